import itertools
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as lr

import relume
from relume_torch import Gradients
from torch_support import bits


class Decay:
    def __init__(self):
        self.calls = 0

    def __call__(self, step):
        self.calls += 1
        return 1 / self.calls


def warm_then(kind):
    return lambda o: lr.SequentialLR(o, [lr.LinearLR(o, total_iters=4), kind(o, 5)], [4])


SCHEDULERS = {
    "lambda": lambda o: lr.LambdaLR(o, lambda step: 0.9**step),
    "callable": lambda o: lr.LambdaLR(o, Decay()),
    "multiplicative": lambda o: lr.MultiplicativeLR(o, lambda step: 0.9),
    "multistep": lambda o: lr.MultiStepLR(o, [2, 5, 5]),
    "exponential": lambda o: lr.ExponentialLR(o, 0.9),
    "polynomial": lambda o: lr.PolynomialLR(o, 10),
    "restarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 2, 2),
    "cyclic": lambda o: lr.CyclicLR(o, 0.01, 0.1, 2),
    "onecycle": lambda o: lr.OneCycleLR(o, 0.1, total_steps=12),
    "plateau": lambda o: lr.ReduceLROnPlateau(o, patience=1),
    "sequential": warm_then(lr.CosineAnnealingLR),
    "chained": lambda o: lr.ChainedScheduler([lr.ConstantLR(o), lr.StepLR(o, 2)]),
    "swa": lambda o: optim.swa_utils.SWALR(o, 0.05),
}


def build(make):
    model = nn.Linear(2, 2)
    optimizer = optim.AdamW(model.parameters(), lr=0.1)
    return {"scheduler": make(optimizer), "optimizer": optimizer, "model": model}


def rates(state, steps):
    found = []
    for _ in range(steps):
        state["optimizer"].step()
        state["scheduler"].step(*[1.0] * isinstance(state["scheduler"], lr.ReduceLROnPlateau))
        found.append(state["optimizer"].param_groups[0]["lr"])
    return found


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_rebuilt_scheduler_goes_on_with_the_same_rates(path, name):
    rates(saved := build(SCHEDULERS[name]), 3)
    relume.save(path, saved)
    target = {
        "model": nn.Linear(2, 2),
        "optimizer": relume.Build(lambda state, _: optim.AdamW(state["model"].parameters())),
        "scheduler": relume.Build(lambda state, _: SCHEDULERS[name](state["optimizer"])),
    }
    target = relume.restore(path, target)
    assert bits(target) == bits(saved)
    assert rates(target, 6) == rates(saved, 6)


@pytest.mark.parametrize("other", [SCHEDULERS["exponential"], warm_then(lr.StepLR)])
def test_another_scheduler_is_refused(path, other):
    relume.save(path, build(SCHEDULERS["sequential"]))
    with pytest.raises(relume.ContractError, match=r"SequentialLR\(LinearLR, CosineAnnealingLR\)"):
        relume.restore(path, build(other))


def test_a_torch_file_is_judged_by_its_settings(path):
    rates(saved := build(SCHEDULERS["multistep"]), 3)
    torch.save({"scheduler": saved["scheduler"].state_dict()}, path)
    target = {"scheduler": build(SCHEDULERS["multistep"])["scheduler"]}
    assert bits(relume.restore(path, target)["scheduler"]) == bits(saved["scheduler"])
    with pytest.raises(relume.ContractError, match="same scheduler"):
        relume.restore(path, {"scheduler": build(SCHEDULERS["polynomial"])["scheduler"]})


def scaled(**options):
    model = nn.Linear(2, 2)
    scaler = torch.amp.GradScaler("cpu", **options)
    optimizer = optim.SGD(model.parameters())
    return {"model": model, "optimizer": optimizer, "scaler": scaler, "pending": Gradients(model)}


def test_a_scaler_steps_straight_after_a_restore(path):
    saved = scaled(init_scale=8.0, growth_interval=1)
    saved["scaler"].scale(saved["model"](torch.ones(2)).sum()).backward()
    relume.save(path, saved)
    target = relume.restore(path, scaled())
    for state in (saved, target):
        state["scaler"].step(state["optimizer"])
        with pytest.raises(relume.UnsupportedError, match="middle of a step"):
            relume.save(path, state, overwrite=True)
        state["scaler"].update()
    assert target["scaler"].get_scale() == 16.0
    assert bits(target["model"]) == bits(saved["model"])
    with pytest.raises(relume.ContractError, match="enabled=False"):
        relume.restore(path, scaled(enabled=False))


@pytest.mark.parametrize("curve", [lambda step: 2.0**-step, partial(pow, 0.5)])
def test_the_functions_of_a_custom_scheduler_stay_the_targets(path, curve):
    class Curved(lr.LRScheduler):
        def __init__(self, optimizer):
            self.curve, self.curves = curve, [curve]
            super().__init__(optimizer)

        def get_lr(self):
            return [self.curve(self.last_epoch)]

    def stepped():
        optimizer = optim.SGD((model := nn.Linear(1, 1)).parameters())
        state = {"model": model, "optimizer": optimizer, "scheduler": Curved(optimizer)}
        optimizer.step()
        return state

    (saved := stepped())["scheduler"].step()
    relume.save(path, saved)
    scheduler = relume.restore(path, stepped())["scheduler"]
    scheduler.step()
    assert (scheduler.get_last_lr(), scheduler.curves) == ([0.25], [curve])


NEW_RATE = ["optimizer/param_groups/*/*lr", "scheduler"]


def build_at(rate, make):
    model = nn.Linear(2, 2)
    optimizer = optim.AdamW(model.parameters(), lr=rate)
    return {"scheduler": make(optimizer), "optimizer": optimizer, "model": model}


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.filterwarnings("error::relume.InexactWarning")
@pytest.mark.parametrize("name", [name for name in SCHEDULERS if name != "plateau"])
def test_the_advice_for_a_new_rate_gives_the_schedule_of_that_rate(path, name):
    rates(saved := build(SCHEDULERS[name]), 3)
    relume.save(path, saved)
    target = relume.restore(path, build_at(0.5, SCHEDULERS[name]), keep=NEW_RATE)
    for _ in range(3):
        target["scheduler"].step()
    assert rates(target, 6) == rates(build_at(0.5, SCHEDULERS[name]), 9)[3:]


@pytest.mark.parametrize("keep", ["optimizer/param_groups/*/lr", "**/param_groups"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_kept_rate_lasts_or_is_warned_of(path, name, keep, recwarn):
    rates(saved := build(SCHEDULERS[name]), 3)
    relume.save(path, saved)
    target = relume.restore(path, build_at(50.0, SCHEDULERS[name]), keep=[keep])
    told = [str(w.message) for w in recwarn if w.category is relume.InexactWarning]
    if name in ("multiplicative", "multistep", "exponential", "polynomial", "plateau", "chained"):
        assert not told and min(rates(target, 3)) > 0.1
    else:
        assert len(told) == 1 and "name 'scheduler' and" in told[0]


class Window:
    def __init__(self):
        self.seen = []


class Forgetful(lr.StepLR):
    """Its `state_dict` leaves out one attribute, and has an object for another."""

    def __init__(self, optimizer):
        self.restarts, self.window = 0, Window()
        super().__init__(optimizer, 2)

    def get_lr(self):
        self.restarts += 1
        self.window.seen.append(self.restarts)
        return [1 / sum(self.window.seen)]

    def state_dict(self):
        return {key: part for key, part in super().state_dict().items() if key != "restarts"}


class Passing:
    def __init__(self, scheduler):
        self.inner, self.is_on = scheduler, True

    def step(self):
        self.inner.step()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Several:
    """It saves only its first scheduler, and loads that into all of them."""

    def __init__(self, *schedulers):
        self.all = list(schedulers)

    def step(self):
        for scheduler in self.all:
            scheduler.step()

    def state_dict(self):
        return self.all[0].state_dict()

    def load_state_dict(self, state):
        for scheduler in self.all:
            scheduler.load_state_dict(dict(state))


class Noam:
    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = self.count**-0.5


@pytest.mark.filterwarnings("error::relume.InexactWarning")
@pytest.mark.parametrize(
    "make",
    [
        Forgetful,
        Noam,
        lambda o: Passing(Forgetful(o)),
        lambda o: Several(lr.StepLR(o, 2), lr.StepLR(o, 3, 0.5)),
        lambda o: lr.SequentialLR(o, [lr.LinearLR(o), Forgetful(o)], [1]),
    ],
)
def test_all_that_a_scheduler_keeps_comes_back(path, make):
    rates(saved := build(make), 3)
    relume.save(path, saved)
    assert rates(relume.restore(path, build(make)), 6) == rates(saved, 6)


@pytest.mark.filterwarnings("error::relume.InexactWarning")
def test_a_wrapped_scheduler_is_judged_by_what_is_inside(path):
    plain = SCHEDULERS["multistep"]
    for before, now in itertools.permutations([plain, lambda o: Passing(plain(o))]):
        rates(saved := build(before), 3)
        relume.save(path, saved, overwrite=True)
        assert rates(relume.restore(path, build(now)), 4) == rates(saved, 4)
        with pytest.raises(relume.ContractError, match=r"MultiStepLR.*ExponentialLR"):
            relume.restore(path, build(lambda o: Passing(SCHEDULERS["exponential"](o))))


def test_a_wrapper_takes_its_own_bare_state_dict(path):
    def make(optimizer):
        return Passing(SCHEDULERS["multistep"](optimizer))

    rates(saved := build(make), 3)
    relume.save(path, saved | {"scheduler": saved["scheduler"].state_dict()})
    assert rates(relume.restore(path, build(make)), 4) == rates(saved, 4)


def test_the_attributes_of_a_scaler_come_back(path):
    class Counting(torch.amp.GradScaler):
        def __init__(self, skipped):
            super().__init__("cpu")
            self.skipped = skipped

    relume.save(path, {"scaler": Counting([4])})
    assert relume.restore(path, {"scaler": Counting([])})["scaler"].skipped == [4]
    relume.save(path, {"scaler": torch.amp.GradScaler("cpu")}, overwrite=True)
    assert relume.restore(path, {"scaler": Counting([1])})["scaler"].skipped == [1]
