"""Each attribute of an object that is taken apart comes back, or is named, or is no state."""

import dataclasses
import logging
import pickle
import random
import threading
from collections import OrderedDict, namedtuple
from functools import cached_property

import numpy as np
import pytest

import relume
from thread_ranks import Job
from toy_framework import Model, Optimizer, Stateful, parameter

pytestmark = pytest.mark.filterwarnings("error")


@dataclasses.dataclass
class Meter:
    size: int = 2


@dataclasses.dataclass(frozen=True)
class FrozenMeter:
    size: int = 2


class _Slots:
    __slots__ = ("__hidden", "count", "total")


@dataclasses.dataclass(frozen=True, slots=True)
class SlottedMeter(_Slots):
    size: int = 2


class Span(namedtuple("Span", "size")):
    pass


class Table(dict):
    pass


class Window(list):
    pass


class Row(tuple):
    def __new__(cls, size):
        return super().__new__(cls, [size])


class Dice(random.Random):
    pass


class Opaque:
    pass


MAKERS = {
    "dataclass": Meter,
    "frozen": FrozenMeter,
    "slots": SlottedMeter,
    "named tuple": Span,
    "dict": lambda size: Table(size=size),
    "list": lambda size: Window([size] * size),
    "tuple": Row,
    "generator": Dice,
}


def having(value, **attributes):
    for name, held in attributes.items():
        object.__setattr__(value, name, held)
    return value


def restored(path, saved, target, **options):
    relume.save(path, {"item": saved})
    return relume.restore(path, {"item": target}, **options)["item"]


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize("target_has_them", [True, False])
def test_attributes_come_back(path, make, target_has_them):
    saved = having(make(3), count=7, total=np.ones(2))
    own = {"count": 0, "total": np.zeros(2)} if target_has_them else {}
    item = restored(path, saved, having(make(2), **own))
    assert type(item) is type(saved) and (item.count, item.total.tolist()) == (7, [1, 1])
    assert item.random() == saved.random() if make is Dice else item == saved
    assert not target_has_them or item.total is own["total"]


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_checkpoint_without_them_leaves_the_targets_and_says_so(path, make):
    with pytest.warns(relume.InexactWarning, match="item: .*lacks the attributes total") as told:
        item = restored(path, make(3), having(make(2), total=5))
    assert item.total == 5 and (make is Dice or item == make(3))
    assert told[0].filename == __file__


def test_private_and_mangled_ones_come_back(path):
    item = restored(path, having(SlottedMeter(), _Slots__hidden=3), SlottedMeter())
    assert item._Slots__hidden == 3


@pytest.mark.parametrize("make", [Meter, Span])
def test_an_object_is_made_with_its_attributes_where_the_target_has_none(path, make):
    (item,) = restored(path, [having(make(3), total=7)], [])
    assert item == make(3) and item.total == 7


def test_it_is_made_without_one_that_cannot_be_made(path):
    saved = having(Meter(3), model=Model(w=parameter([1.0])), total=7)
    with pytest.warns(relume.InexactWarning, match="item: .*without the attributes 'model'"):
        assert vars(restored(path, saved, None)) == {"size": 3, "total": 7}


def _cyclic():
    loop = []
    loop.append(loop)
    return loop


class Unready(Stateful):
    def state_dict(self):
        raise RuntimeError("not ready")


@pytest.mark.parametrize(
    "make",
    [
        Opaque,
        lambda: [np.ones(2), Opaque()],
        lambda: [np.ones(2), Stateful({"deep": Opaque()})],
        lambda: Meter([np.ones(2), Meter(Opaque())]),
        lambda: Optimizer([parameter([1.0])]),
        Unready,
        _cyclic,
    ],
)
def test_one_that_cannot_be_stored_is_named_and_keeps_the_targets_value(path, make):
    with pytest.warns(relume.InexactWarning, match="item/tool is left out") as told:
        relume.save(path, {"item": having(Meter(3), tool=make(), count=7)})
    assert told[0].filename == __file__
    assert not relume.open(path).leaves
    tool = make()
    item = relume.restore(path, {"item": having(Meter(), tool=tool, count=0)})["item"]
    assert (item.size, item.count) == (3, 7) and item.tool is tool


def test_a_saved_value_that_the_targets_cannot_take_is_named(path):
    tool = Opaque()
    with pytest.warns(relume.InexactWarning, match="item/tool keeps its value"):
        assert restored(path, having(Meter(), tool=1), having(Meter(), tool=tool)).tool is tool


def test_a_saved_object_that_cannot_be_made_is_named(path):
    saved = having(Meter(3), model=Model(w=parameter([1.0])))
    with pytest.warns(relume.InexactWarning, match="item/model/w"):
        assert restored(path, saved, having(Meter(), model=None)).model is None


def test_what_is_no_state_is_passed_over_in_silence(path):
    def make():
        tools = {"log": logging.getLogger("x"), "lock": threading.Lock(), "hooks": [lambda: 0]}
        return having(Meter(), kind=Opaque, **tools)

    target = make()
    lock = target.lock
    assert restored(path, make(), target).lock is lock
    assert relume.load(path) == {"item": {"size": 2}}


@pytest.mark.parametrize("options", [{}, {"sources": lambda *_: None}, {"donate": True}])
def test_a_reference_back_to_the_holder_stays_the_targets(path, options):
    def make(count):
        parent = Meter(having(Meter(), count=count))
        parent.size.parent = parent
        return parent

    item = restored(path, make(7), make(0), **options)
    assert item.size.count == 7 and item.size.parent is item


def test_a_model_and_its_optimizer_may_be_attributes(path):
    def make(fill):
        model = Model(w=parameter([fill]))
        return having(Meter(), optimizer=Optimizer([model.w], fill), model=model)

    item = restored(path, make(3.0), make(0.0))
    assert item.model.w.values == 3 and item.optimizer.slots[item.model.w].values == 3


def test_a_field_that_is_set_late_comes_back(path):
    @dataclasses.dataclass
    class Best:
        loss: float = dataclasses.field(init=False)

    assert restored(path, having(Best(), loss=0.5), Best()).loss == 0.5


def test_a_cached_property_comes_back_without_being_computed(path):
    @dataclasses.dataclass
    class Noise:
        draws: list

        @cached_property
        def sample(self):
            return self.draws.pop()

    saved = Noise([1, 2])
    assert saved.sample == 2
    item = restored(path, saved, Noise([]))
    assert (item.sample, item.draws) == (2, [1])


def test_an_attribute_that_is_a_field_too_is_filled_from_a_checkpoint_without_it(path):
    weights = np.zeros(2)
    with pytest.warns(relume.InexactWarning, match="alias"):
        item = restored(path, Meter(np.ones(2)), having(Meter(weights), alias=weights))
    assert item.alias is item.size and weights.all()


@pytest.mark.parametrize(
    "value",
    [
        having(Table(a=1), _cursor=1),
        having(np.ones(2).view(type("Scaled", (np.ndarray,), {})), _cursor=1),
    ],
    ids=["container", "array"],
)
def test_attributes_that_have_no_place_are_named(path, value):
    with pytest.warns(relume.InexactWarning, match="item: the attributes _cursor"):
        relume.save(path, {"item": value})


def test_one_that_differs_by_rank_does_not_refuse_another_number_of_ranks(path):
    Job(2).run(lambda rank, group: relume.save(path, having(Meter(3), rank=rank), group=group))
    with pytest.warns(relume.InexactWarning, match="rank keeps its value"):
        item = relume.restore(path, having(Meter(), rank=5))
    assert (item.size, item.rank) == (3, 5)


def test_a_trusted_pickle_gives_such_a_container_as_it_is(tmp_path):
    (file := tmp_path / "other.pkl").write_bytes(pickle.dumps([having(Window([1]), cursor=3)]))
    assert relume.load(file, trust=True)[0].cursor == 3


def test_an_attribute_may_mirror_an_item_or_only_share_its_name(path):
    mirror = Table(count=1)
    mirror.__dict__ = mirror
    relume.save(path, {"mirror": mirror, "item": having(Table(count=1), count=7)})
    assert relume.load(path)["mirror"] == {"count": 1}
    item = relume.restore(path, {"item": having(Table(count=0), count=2)})["item"]
    assert (item["count"], item.count) == (1, 7)


def _refuse(*arguments):
    raise TypeError("it is frozen")


@pytest.mark.parametrize(
    ("base", "methods"),
    [
        (dict, ["__setitem__"]),
        (dict, ["__setitem__", "clear", "update"]),
        (OrderedDict, ["clear"]),
        (list, ["__setitem__", "clear", "extend", "append"]),
    ],
)
@pytest.mark.parametrize("array", [False, True])
def test_a_frozen_container_is_replaced(path, base, methods, array):
    kind = type("Frozen", (base,), dict.fromkeys(methods, _refuse))

    def make(fill):
        parts = [fill, np.full(1, fill)] if array else [fill]
        return kind(parts if base is list else enumerate(parts))

    target = make(0)
    item = restored(path, make(3), target)
    assert type(item) is kind and item == make(3) and target[0] == 0


def test_a_tuple_with_its_own_constructor_is_made_again(path):
    item = restored(path, Row(3), Row(0))
    assert type(item) is Row and item == (3,)


@pytest.mark.parametrize(
    ("base", "seed"), [(np.random.RandomState, int), (np.random.Generator, np.random.PCG64)]
)
def test_a_subclass_of_a_numpy_generator_has_its_attributes(path, base, seed):
    class Counting(base):
        draws = 0

    (saved := Counting(seed(0))).draws = 3
    relume.save(path, saved)
    restored = relume.restore(path, Counting(seed(1)))
    assert (restored.draws, restored.random()) == (3, saved.random())
