"""Arrays are matched, plain values are replaced, and mutable things are filled in place."""

import dataclasses
import random
from collections import Counter, deque, namedtuple

import numpy as np
import pytest

import relume
from exact_trees import assert_exact, portrait
from toy_framework import Immutable, Model, Optimizer, Stateful, parameter

Moments = namedtuple("Moments", "count mu")


@dataclasses.dataclass
class Config:
    rate: float = 0.0
    tags: list = dataclasses.field(default_factory=list)


def restored(path, saved, target, **options):
    relume.save(path, {"item": saved}, overwrite=True)
    return relume.restore(path, {"item": target}, **options)["item"]


def test_mutable_objects_and_containers_are_filled_in_place(path):
    saved = {"w": [np.ones(2)], "losses": [1.5], "seen": {3}, "cfg": {"a": [1]}, "step": 4}
    relume.save(path, saved)
    target = {"w": [np.zeros(2)], "losses": [], "seen": {9}, "cfg": {"a": [], "b": 0}, "step": 0}
    parts = [target["w"], target["w"][0], target["losses"], target["seen"], target["cfg"]["a"]]
    assert relume.restore(path, target) is target
    assert_exact(target, saved)
    assert_exact(parts, [[np.ones(2)], np.ones(2), [1.5], {3}, [1]])


def test_what_is_immutable_is_returned_anew(path):
    relume.save(path, (np.ones(2), 5, Immutable([7])))
    array, old = np.zeros(2), Immutable([0])
    new = relume.restore(path, (array, 0, old))
    assert new[0] is array and new[1] == 5
    assert (new[2].values.tolist(), old.values.tolist()) == ([7], [0])


def test_arrays_are_matched_by_key_whatever_their_order(path):
    state = restored(path, {"a": np.ones(1), "b": np.full(1, 2.0)}, {k: np.zeros(1) for k in "ba"})
    assert (state["a"], state["b"]) == (1, 2)


@pytest.mark.parametrize(
    ("saved", "target"),
    [
        ([1, 2, 3], []),
        ([], [1, 2, 3]),
        ([{"loss": 1.0}], [{"other": 2}, {}]),
        ({"new": 1}, {"old": 2}),
        ({}, {"old": 2}),
        ("text", 0),
        (None, 3.5),
        (1, 1.0),
        (1, True),
        ((1, 2), (0,)),
        ((1, 2), []),
        (Counter({10: 1}), {}),
        (deque([1], 5), deque(maxlen=2)),
        ([np.ones(2), np.ones(3)], []),
        ({"w": np.ones(2)}, {}),
        ({"w": np.ones(2)}, None),
        (np.array(3, np.int32), 0),
        (np.ones(3), None),
        ([Config(0.5, ["a"])], []),
        ([Moments(1, 2), Moments(3, 4)], [Moments(0, 0)]),
        (Config(0.5), None),
    ],
    ids=repr,
)
def test_what_holds_no_arrays_is_replaced_by_what_was_saved(path, saved, target):
    assert_exact(restored(path, saved, target), saved)


def test_a_python_scalar_beside_arrays_accepts_a_saved_array(path):
    saved = Moments(np.array(3, np.int32), np.ones(2))
    assert_exact(restored(path, saved, Moments(0, np.zeros(2))), saved)


def test_a_scalar_array_accepts_a_number_only_if_it_is_exact(path):
    assert_exact(restored(path, 3, np.zeros((), np.int32)), np.array(3, np.int32))
    for number, dtype in [(0.1, np.float32), (2**40, np.int32), (-1, np.uint64), (2, bool)]:
        with pytest.raises(relume.ContractError, match="item"):
            restored(path, number, np.zeros((), dtype))


def test_the_content_of_a_state_dict_object_takes_the_saved_structure_and_dtypes(path):
    saved = {"best": np.ones(3, np.float16), "history": [1, 2], "nested": {0: (np.ones(1), None)}}
    old = np.zeros(9)
    target = Stateful({"best": old, "gone": 1})
    assert restored(path, Stateful(saved), target) is target
    assert_exact(target.state, saved)
    assert not old.any()


def test_a_state_dict_object_sees_its_old_state_until_it_loads(path):
    own = {"w": np.zeros(2), "n": 0}
    restored(path, Stateful({"w": np.ones(2), "n": 1}), Stateful(own))
    assert_exact(own, {"w": np.zeros(2), "n": 0})


@pytest.mark.parametrize("state", [[1, 2], 5, b"bytes", np.arange(3), {}], ids=repr)
def test_a_state_dict_may_be_any_tree(path, state):
    assert_exact(restored(path, Stateful(state), Stateful({"old": 1})).state, state)


def test_an_object_and_its_state_dict_stand_for_each_other(path):
    assert restored(path, {"n": 1}, Stateful()).state == {"n": 1}
    assert restored(path, Stateful({"n": 1}), {}) == {"n": 1}


def test_an_object_that_forwards_its_methods_is_saved(path):
    class Wrapper:
        def __init__(self, inner):
            self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict

    inner = Stateful()
    restored(path, Wrapper(Stateful({"n": 1})), Wrapper(inner))
    assert inner.state == {"n": 1}


@pytest.mark.parametrize(
    ("saved", "target", "named"),
    [
        ({"w": np.ones(10)}, {"w": np.zeros(20)}, r"item/w.*\b10\b.*\b20\b"),
        ({"w": np.ones((2, 3))}, {"w": np.zeros((3, 2))}, "item/w"),
        ({"w": np.ones(())}, {"w": np.zeros(1)}, "item/w"),
        ({"w": np.ones(2, "f4")}, {"w": np.zeros(2, "f8")}, "item/w.*float32.*float64.*cast"),
        ({"w": np.ones(2)}, {"w": np.zeros(2), "b": np.zeros(2)}, "item/b.*keep"),
        ({"w": np.ones(2)}, {"w": np.zeros(2), "n": 0}, "item/n"),
        ({"w": np.ones(2), "b": np.ones(2)}, {"w": np.zeros(2)}, "item/b.*unexpected"),
        ({"w": np.ones(2), "n": 1}, {"w": np.zeros(2)}, "item/n"),
        ([np.ones(2)], [np.zeros(2), np.zeros(2)], "item/1"),
        ([np.ones(2), np.ones(2)], [np.zeros(2)], "item/1"),
        ({0: np.ones(2)}, {"0": np.zeros(2)}, "item/"),
        ({"a.b": np.ones(2)}, {"a": {"b": np.zeros(2)}}, "item/a"),
        ("text", np.zeros(2), "item"),
        (None, np.zeros(2), "item"),
        ({"w": np.ones(2)}, np.zeros(2), "item"),
        (np.ones(2), {"w": np.zeros(2)}, "item"),
        (Moments(1, 2), Config(), "item/rate"),
        (None, Config(), "item"),
    ],
)
def test_a_mismatch_is_named_and_touches_nothing(path, saved, target, named):
    relume.save(path, {"step": 9, "first": np.ones(2), "item": saved})
    state = {"step": 0, "first": np.zeros(2), "item": target}
    before = portrait(state)
    with pytest.raises(relume.ContractError, match=named) as caught:
        relume.restore(path, state)
    assert portrait(state) == before
    assert caught.value.modified is False
    assert str(path) in str(caught.value)


def test_all_differences_are_reported_at_once(path):
    names = ("wide", "precise", "surplus")
    relume.save(path, {"model": Model(**{n: parameter([1.0]) for n in (*names, "thawed")})})
    model = Model(
        wide=parameter([0.0, 0.0]),
        precise=parameter([0]),
        absent=parameter([0.0]),
        thawed=parameter([0.0], trainable=False),
    )
    with pytest.raises(relume.ContractError) as caught:
        relume.restore(path, {"model": model, "scheduler": Stateful()})
    for name in (*names, "absent", "thawed", "scheduler"):
        assert name in str(caught.value)


@pytest.mark.parametrize("item", [{"w": np.zeros(2)}, 0, [], Stateful(), relume.Build(print)])
def test_a_mistyped_item_gets_the_nearest_name(path, item):
    relume.save(path, {"model": {"w": np.ones(2)}, "step": 1})
    with pytest.raises(relume.ContractError, match=r"modle.*'model'"):
        relume.restore(path, {"modle": item})


def test_a_target_with_only_plain_items_takes_only_those(path):
    relume.save(path, {"model": {"w": np.ones(2)}, "step": 7})
    assert relume.restore(path, {"step": 0}) == {"step": 7}


def test_an_abstract_array_is_a_valid_target_and_cannot_be_saved(path):
    abstract = Immutable(np.zeros(2), abstract=True)
    assert restored(path, np.ones(2), abstract).values.tolist() == [1, 1]
    with pytest.raises(relume.UnsupportedError, match="item"):
        restored(path, abstract, None)


def test_each_leaf_goes_to_the_device_of_its_own_target(path):
    saved = {name: Immutable([i], "gpu:7") for i, name in enumerate("abc")}
    devices = {"a": "host", "b": "gpu:0", "c": "gpu:1"}
    state = restored(path, saved, {name: Immutable([9], on) for name, on in devices.items()})
    assert {name: array.device for name, array in state.items()} == devices
    assert [array.values[0] for array in state.values()] == [0, 1, 2]


def test_a_container_that_stands_twice_in_the_target_can_take_two_values(path):
    saved = {"params": {"w": Immutable([1])}, "ema": {"w": Immutable([2])}, "a": [1], "b": [2]}
    relume.save(path, saved)
    params, empty = {"w": Immutable([0])}, []
    state = relume.restore(path, {"params": params, "ema": params, "a": empty, "b": empty})
    assert [state[name]["w"].values[0] for name in ("params", "ema")] == [1, 2]
    assert (state["a"], state["b"]) == ([1], [2])


def test_a_nested_container_that_stands_twice_can_take_two_values(path):
    relume.save(path, {"a": {"log": [1]}, "b": {"log": [2]}})
    log = []
    assert relume.restore(path, {"a": {"log": log}, "b": {"log": log}}) == relume.load(path)


def test_a_container_that_stands_twice_stays_one_if_its_values_agree(path):
    losses = [1.0]
    relume.save(path, {"a": losses, "b": losses})
    losses = []
    state = relume.restore(path, {"a": losses, "b": losses})
    assert state["a"] is state["b"] is losses and losses == [1.0]


def test_one_object_cannot_take_two_states(path):
    relume.save(path, {"a": Stateful({"n": 1}), "b": Stateful({"n": 2})})
    one = Stateful()
    with pytest.raises(relume.ContractError):
        relume.restore(path, {"a": one, "b": one})


def test_one_generator_cannot_take_two_states(path):
    relume.save(path, {"a": np.random.default_rng(1), "b": np.random.default_rng(2)})
    one = np.random.default_rng(0)
    with pytest.raises(relume.ContractError):
        relume.restore(path, {"a": one, "b": one})


GENERATORS = {
    "Random": random.Random,
    "RandomState": np.random.RandomState,
    **{
        name: lambda seed, name=name: np.random.Generator(getattr(np.random, name)(seed))
        for name in ("PCG64", "MT19937", "Philox", "SFC64")
    },
}


def draw(generator):
    # An odd number of normal draws leaves a spare one inside the older generators.
    return generator.gauss(0, 1) if hasattr(generator, "gauss") else generator.normal()


@pytest.mark.parametrize("make", GENERATORS.values(), ids=GENERATORS)
def test_a_generator_continues_its_stream(path, make):
    source, target = make(1), make(2)
    draw(source)
    assert restored(path, source, target) is target
    assert [draw(target) for _ in range(5)] == [draw(source) for _ in range(5)]


def test_a_generator_spawns_the_same_children(path):
    source, target = np.random.default_rng(1), np.random.default_rng(2)
    source.spawn(2)
    target = restored(path, source, target)
    assert target.spawn(1)[0].random() == source.spawn(1)[0].random()


def test_another_kind_of_generator_is_refused(path):
    with pytest.raises(relume.ContractError, match=r"PCG64.*Philox"):
        restored(path, GENERATORS["PCG64"](0), GENERATORS["Philox"](0))


def test_rng_stands_for_the_global_generators_and_saving_draws_nothing(path):
    def seed():
        random.seed(5)
        np.random.seed(5)

    def draws():
        return [draw(random), draw(np.random), random.random(), np.random.random()]

    seed()
    expected = draws()
    seed()
    relume.save(path, {"rng": relume.RNG()})
    assert draws() == expected
    relume.restore(path, {"rng": relume.RNG()})
    assert draws() == expected


def test_optimizer_state_is_bound_to_parameter_ids_and_not_to_positions(path):
    model = Model(a=parameter([1.0]), b=parameter([2.0]))
    optimizer = Optimizer([model.a, model.b], fill=10, rate=0.5)
    relume.save(path, {"optimizer": optimizer, "model": model})
    model = Model(b=parameter([0.0]), a=parameter([0.0]))
    optimizer = Optimizer([model.b, model.a])
    relume.restore(path, {"optimizer": optimizer, "model": model})
    assert [optimizer.slots[p].values[0] for p in (model.a, model.b)] == [10, 11]
    assert optimizer.rate == 0.5


def test_an_optimizer_with_a_parameter_outside_the_models_is_refused_by_path(path):
    with pytest.raises(relume.ContractError, match=r"opt.*outside"):
        relume.save(path, {"model": Model(), "opt": Optimizer([parameter([1.0])])})
