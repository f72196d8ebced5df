"""What an optimizer or a scheduler was built with, and what a restore lacks for it."""

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import relume
from torch_support import bits, launch

pytestmark = pytest.mark.filterwarnings("error::relume.InexactWarning")


class Decay:
    def __init__(self, optimizer, total):
        self.optimizer, self.total, self.slope, self.done = optimizer, total, 1 / total, 0

    def step(self):
        self.done += 1
        self.optimizer.param_groups[0]["lr"] = 1 - self.done * self.slope

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Clipping(optim.SGD):
    def __init__(self, parameters, limit=1.0):
        super().__init__(parameters, 0.1)
        self.limit, self.calls, self.epoch = limit, 0, 0

    def step(self):
        self.calls += 1
        self.limit *= 0.5
        super().step()


def scheduled(total):
    model = nn.Linear(1, 1)
    optimizer = optim.SGD(model.parameters())
    return {"model": model, "optimizer": optimizer, "scheduler": Decay(optimizer, total)}


def clipping(**options):
    model = nn.Linear(1, 1)
    return {"model": model, "optimizer": Clipping(model.parameters(), **options)}


def test_a_run_that_is_extended_goes_on_with_its_new_settings(path):
    (saved := scheduled(4))["scheduler"].step()
    relume.save(path, saved)
    with pytest.warns(relume.InexactWarning, match="total=4, slope=0.25.*keep="):
        longer = relume.restore(path, scheduled(8))["scheduler"]
    assert (longer.total, longer.slope, longer.done) == (8, 0.125, 1)
    kept = relume.restore(path, scheduled(8), keep=["**/total", "**/slope"])["scheduler"]
    assert (kept.total, kept.slope, kept.done) == (8, 0.125, 1)


def test_what_training_assigns_comes_back_though_it_is_an_argument_or_set_from_outside(path):
    (saved := clipping())["optimizer"].step()
    saved["optimizer"].epoch = 3
    relume.save(path, saved)
    restored = relume.restore(path, clipping(limit=7.0))["optimizer"]
    assert (restored.limit, restored.calls, restored.epoch) == (0.5, 1, 3)


def test_a_checkpoint_without_attributes_names_those_that_training_changes(path):
    saved = clipping()
    for name in ("limit", "calls", "epoch", "defaults"):
        delattr(saved["optimizer"], name)
    relume.save(path, saved)
    assert "attributes" not in relume.load(path)["optimizer"]
    with pytest.warns(relume.InexactWarning, match=r"lacks the attributes \['limit', 'calls'\]"):
        relume.restore(path, clipping())


def save_by_rank(path):
    state = clipping()
    nn.init.zeros_(state["model"].weight), nn.init.ones_(state["model"].bias)
    state["optimizer"].calls, state["optimizer"].epoch = 5, 10 + dist.get_rank()
    relume.save(path, state)
    return relume.restore(path, clipping())["optimizer"].epoch


def test_an_attribute_that_differs_by_rank_does_not_stop_a_resize(path):
    assert launch(2, save_by_rank, path) == [10, 11]
    for policy in ("error", "first"):
        with pytest.warns(relume.InexactWarning, match="epoch keeps its value.*on_resize='keep'"):
            state = relume.restore(path, clipping(), on_resize=policy)
        assert (state["model"].bias, state["optimizer"].calls, state["optimizer"].epoch) == (
            1,
            5,
            0,
        )
    assert relume.restore(path, clipping(), on_resize="keep")["optimizer"].epoch == 0
    named = relume.restore(path, clipping(), on_resize={"**/epoch": "first"})
    assert named["optimizer"].epoch == 10


def test_keeping_the_whole_optimizer_warns_of_the_rate(path):
    relume.save(path, scheduled(4))
    with pytest.warns(relume.InexactWarning, match="spares the optimizer's rate"):
        relume.restore(path, scheduled(4), keep=["optimizer"])
    relume.restore(path, scheduled(4), keep=["optimizer", "scheduler"])


def test_an_array_among_the_attributes_is_filled_under_its_views(path):
    def build(value):
        state = clipping()
        state["optimizer"].weights = torch.full((2,), value).numpy()
        return state

    relume.save(path, build(3.0))
    view = (target := build(0.0))["optimizer"].weights[:1]
    relume.restore(path, target)
    assert view.tolist() == [3]


class Several:
    """`pack` and `unpack` say how its `state_dict` arranges those of its optimizers."""

    def __init__(self, optimizers, pack, unpack):
        self.optimizers, self.pack, self.unpack = optimizers, pack, unpack
        self.norm = torch.zeros(())

    def zero_grad(self):
        for inner in self.optimizers:
            inner.zero_grad()

    def step(self):
        self.norm += 1
        for inner in self.optimizers:
            inner.step()

    def state_dict(self):
        return self.pack([inner.state_dict() for inner in self.optimizers])

    def load_state_dict(self, state):
        for inner, own in zip(self.optimizers, self.unpack(state), strict=True):
            inner.load_state_dict(own)


class One(Several):
    def __init__(self, optimizers, pack, unpack):
        self.inner, self.pack, self.unpack = optimizers[0], pack, unpack
        self.norm = torch.zeros(())

    optimizers = property(lambda self: [self.inner])


@pytest.mark.parametrize("kind", [Several, One])
@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (list, list),
        (lambda parts: dict(enumerate(parts)), dict.values),
        (lambda parts: {"all": parts[::-1], "version": 2}, lambda state: state["all"][::-1]),
        (lambda parts: (7, *parts), lambda state: state[1:]),
    ],
)
def test_a_pt_file_shows_a_container_as_its_own_state_dict(tmp_path, kind, pack, unpack):
    def build():
        model = nn.Linear(2, 2)
        inner = [optim.Adam([model.weight]), optim.Adam([model.bias], 0.5)]
        return {"model": model, "optimizer": kind(inner, pack, unpack)}

    saved, by_torch = build(), build()
    saved["model"](torch.ones(2)).square().sum().backward()
    saved["optimizer"].step()
    relume.save(tmp_path / "c.pt", saved)
    by_torch["optimizer"].load_state_dict(torch.load(tmp_path / "c.pt")["optimizer"])
    by_relume = relume.restore(tmp_path / "c.pt", build())
    expected = bits(saved["optimizer"].state_dict())
    assert bits(by_torch["optimizer"].state_dict()) == expected
    assert bits(by_relume["optimizer"].state_dict()) == expected
    assert by_relume["optimizer"].norm == 1


class Schedules:
    def __init__(self, optimizer):
        self.all = [optim.lr_scheduler.StepLR(optimizer, size) for size in (1, 2)]

    def step(self):
        for inner in self.all:
            inner.last_epoch += 1

    def state_dict(self):
        return [inner.state_dict() for inner in self.all]

    def load_state_dict(self, state):
        for inner, own in zip(self.all, state, strict=True):
            inner.load_state_dict(own)


@pytest.mark.parametrize("make", [Schedules, lambda optimizer: Decay(optimizer, 4)])
def test_a_pt_file_shows_a_scheduler_as_its_own_state_dict(tmp_path, make):
    saved, target = scheduled(4), scheduled(4)
    for state, value in ((saved, 1.0), (target, 0.0)):
        state["scheduler"] = make(state["optimizer"])
        state["scheduler"].noise = torch.tensor(value)
    saved["scheduler"].step()
    relume.save(tmp_path / "c.pt", saved)
    assert torch.load(tmp_path / "c.pt")["scheduler"] == saved["scheduler"].state_dict()
    restored = relume.restore(tmp_path / "c.pt", target)["scheduler"]
    assert restored.state_dict() == saved["scheduler"].state_dict() and restored.noise == 1


def test_a_scheduler_whose_load_gives_a_new_one_comes_back(path):
    class Immutable(Decay):
        def load_state_dict(self, state):
            (loaded := Immutable(self.optimizer, self.total)).done = state["done"]
            return loaded

    saved, target = scheduled(4), scheduled(4)
    for state in (saved, target):
        state["scheduler"] = Immutable(state["optimizer"], 4)
    saved["scheduler"].step()
    relume.save(path, saved)
    assert relume.restore(path, target)["scheduler"].done == 1
