import itertools
import random
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import relume
from torch_support import launch

pytestmark = pytest.mark.filterwarnings("error::relume.InexactWarning")


class Counting(nn.Module):
    def __init__(self, how):
        super().__init__()
        if how in ("persistent", "transient"):
            self.register_buffer("seen", torch.zeros(2), persistent=how == "persistent")
        else:
            self.seen = {"attribute": torch.zeros(2), "unset": None, "list": []}[how]

    def forward(self, x):
        if isinstance(self.seen, list):
            self.seen.append(x)
        else:
            self.seen = x if self.seen is None else self.seen + x
        return self


class Declaring(Counting):
    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, seen):
        self.seen = seen


@pytest.mark.parametrize("how", ["transient", "attribute", "unset", "list"])
def test_a_tensor_that_changed_and_was_not_saved_is_named(path, how):
    relume.save(path, {"model": nn.Sequential(Counting(how)(torch.ones(2)))})
    assert relume.load(path) == {"model": {}}
    with pytest.warns(relume.InexactWarning, match=r"model.*0\.seen.*get_extra_state"):
        relume.restore(path, {"model": nn.Sequential(Counting(how))})


@pytest.mark.parametrize("build", [lambda: Counting("persistent"), lambda: Declaring("unset")])
def test_the_advice_works(path, build):
    relume.save(path, build()(torch.ones(2)))
    assert relume.restore(path, build()).seen.tolist() == [1, 1]


def test_a_tensor_that_the_state_holds_too_is_not_named(path):
    saved, target = Counting("attribute")(torch.ones(2)), Counting("attribute")
    relume.save(path, {"model": saved, "seen": saved.seen})
    relume.restore(path, {"model": target, "seen": target.seen})
    assert target.seen.tolist() == [1, 1]


class Stateless(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.register_buffer("positions", torch.arange(float(length)), persistent=False)
        self.mask, self.cached_table = torch.ones(2, 2).triu_(), None
        self.layers = nn.Sequential(
            nn.utils.spectral_norm(nn.Linear(2, 2)),
            prune.random_unstructured(nn.Linear(2, 2), "weight", 0.5),
            nn.GRU(2, 2),
        )

    def forward(self, x):
        self.cached_table = self.positions.cos()
        return self.layers(x)


@pytest.mark.parametrize(("length", "dtype"), [(3, torch.float), (5, torch.float), (3, torch.half)])
def test_constants_caches_and_derived_weights_are_not_named(path, length, dtype):
    with torch.no_grad():
        (saved := Stateless(3))(torch.ones(1, 2))
    relume.save(path, saved)
    assert [*relume.load(path)] == [*saved.state_dict()]
    relume.restore(path, Stateless(length).to(dtype), cast=True)


def test_a_module_in_a_plain_list_is_named_unless_it_is_registered_too(path):
    def build():
        model = nn.Sequential(nn.Linear(2, 2))
        model.aliases, model.hidden = [model, model[0], model[0].weight], [nn.Linear(2, 2)]
        return model

    relume.save(path, build())
    with pytest.warns(relume.InexactWarning, match=r"\['hidden'\] had other values"):
        relume.restore(path, build(), keep=["0.weight"])


def test_a_large_tensor_is_read_again_once_it_has_changed(path):
    def build():
        (model := nn.Identity()).table = torch.zeros(1 << 19)
        return model

    relume.save(path, saved := build())
    relume.restore(path, build())
    saved.table[-1] = 1
    relume.save(path, saved, overwrite=True)
    with pytest.warns(relume.InexactWarning, match="table"):
        relume.restore(path, build())


def test_state_that_a_wrapper_adds_is_named(path):
    (model := nn.DataParallel(nn.Linear(2, 2))).temperature = nn.Parameter(torch.ones(()))
    with pytest.warns(relume.InexactWarning, match="temperature.*not saved"):
        relume.save(path, model)


def resume_in_parallel(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    def build():
        model = nn.Sequential(nn.Linear(2, 2))
        model.register_buffer("rank", torch.tensor(torch.distributed.get_rank()), persistent=False)
        return model

    flatten = partial(FullyShardedDataParallel, device_id=torch.device("cpu"))
    shard = partial(fully_shard, mesh=init_device_mesh("cpu", (2,)))
    wraps = nn.parallel.DistributedDataParallel, flatten, partial(flatten, use_orig_params=True)
    warnings.simplefilter("error", relume.InexactWarning)
    for index, wrap in enumerate([*wraps, shard, partial(torch.compile, backend="eager")]):
        with torch.no_grad():
            (saved := wrap(build()))(torch.ones(2))
        relume.save(folder / str(index), saved)
        relume.restore(folder / str(index), wrap(build()))
    return index


def test_what_parallelism_keeps_in_a_module_is_not_named(tmp_path):
    assert launch(2, resume_in_parallel, tmp_path) == [4, 4]


class Drawing(nn.Module):
    def __init__(self, make, draw):
        super().__init__()
        self.source, self.draw = make(), draw
        self.calls, self.batch, self.cached_length, self.rate = 0, 0, 0, 0.1

    def forward(self, x):
        self.batch = len(x)
        self.cached_length = max(self.cached_length, self.batch)
        self.calls += 1
        return self


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda: torch.Generator().manual_seed(0), lambda source: torch.rand(1, generator=source)),
        (lambda: np.random.default_rng(0), lambda source: source.random()),
        (lambda: np.random.RandomState(0), lambda source: source.rand()),
        (lambda: random.Random(0), lambda source: source.random()),
        (lambda: np.zeros(3), lambda source: source.fill(1)),
        (itertools.count, next),
    ],
)
def test_a_generator_or_an_array_is_named_once_it_has_changed(path, make, draw):
    relume.save(path, model := Drawing(make, draw))
    relume.restore(path, Drawing(make, draw))
    draw(model.source)
    relume.save(path, model, overwrite=True)
    with pytest.warns(relume.InexactWarning, match=r"\['source'\] had other values"):
        relume.restore(path, Drawing(make, draw))


def test_only_a_number_that_is_carried_over_is_named(path):
    relume.save(path, Drawing(int, None)([1, 2]))
    with pytest.warns(relume.InexactWarning, match=r"\['calls'\] had other values"):
        relume.restore(path, Drawing(int, None))


class Tally:
    def __init__(self):
        self.count, self.total = 0, torch.zeros(())

    def add(self):
        self.count += 1


class Tracking(nn.Module):
    def __init__(self):
        super().__init__()
        self.updates, self.losses, self.heat, self.is_ready, self.tally = 0, [], 1.0, False, Tally()

    def forward(self):
        if not self.is_ready:
            self.is_ready = True
        return self.heat

    def update(self):
        self.updates += 1

    def note(self):
        self.losses.append(0.5)

    def cool(self):
        self.heat = 0.5


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("updates", Tracking.update),
        ("losses", Tracking.note),
        ("heat", Tracking.cool),
        ("tally.count", lambda model: model.tally.add()),
        ("tally.total", lambda model: model.tally.total.add_(1)),
    ],
)
def test_what_any_method_carries_over_is_named_also_in_a_helper(path, name, change):
    change(model := Tracking())
    model()
    relume.save(path, model)
    with pytest.warns(relume.InexactWarning, match=rf"\['{name}'\] had other values"):
        relume.restore(path, Tracking())
    relume.restore(path, model)


def test_an_object_that_saves_itself_is_named_unless_something_saves_it(path):
    (model := nn.Linear(1, 1)).scaler = torch.amp.GradScaler("cpu")
    with pytest.warns(relume.InexactWarning, match="GradScaler in its 'scaler'"):
        relume.save(path, model)
    relume.save(path, {"model": model, "scaler": model.scaler}, overwrite=True)
    (declaring := Declaring("unset")).scaler = model.scaler
    relume.save(path, declaring, overwrite=True)


def test_the_scale_of_a_tensor_subclass_is_named(path):
    class Scaled(nn.Parameter):
        pass

    def build(scale):
        (model := nn.Module()).weight = Scaled(torch.ones(1))
        model.weight.scale = scale
        return model

    with pytest.warns(relume.InexactWarning, match=r"without its attributes \['scale'\]"):
        relume.save(path, build(2.0).weight)
    relume.save(path, build(2.0), overwrite=True)
    relume.restore(path, build(2.0))
    with pytest.warns(relume.InexactWarning, match=r"weight\.scale"):
        relume.restore(path, build(1.0))


def test_an_optimizer_that_only_a_module_holds_is_named(path):
    model = nn.Linear(1, 1)
    model.optimizers = [torch.optim.Adam(model.parameters())]
    with pytest.warns(relume.InexactWarning, match="'optimizers'.*put it in the state too"):
        relume.save(path, {"model": model})
    relume.save(path, {"model": model, "optimizers": model.optimizers}, overwrite=True)


def test_a_result_that_forward_only_leaves_behind_is_no_state(path):
    class Attending(nn.Module):
        def forward(self, x):
            self.attention = x.softmax(0)
            return self

    relume.save(path, Attending()(torch.ones(2)))
    assert not relume.check(path, Attending()).warnings
    relume.restore(path, Attending())
