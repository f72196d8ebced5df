"""Optimizers inside other objects, and the state that optimizers keep beside their slots."""

import itertools
import logging
import warnings
from argparse import Namespace
from collections import defaultdict
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import relume
from torch_support import GLOO_AVERAGES, bits, launch

pytestmark = pytest.mark.filterwarnings("error::relume.InexactWarning")


class Averaging(optim.Optimizer):
    """It has slots of its own, and shares its groups with an Adam that its state_dict lacks."""

    def __init__(self, parameters, kind=optim.Adam):
        super().__init__(parameters, {"pull": 0.3})
        self.inner = kind(self.param_groups, lr=0.1)
        self.param_groups = self.inner.param_groups

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for parameter in self.param_groups[0]["params"]:
            mean = self.state[parameter].setdefault("mean", parameter.clone())
            parameter.lerp_(mean.lerp_(parameter, 0.5), 0.3)


class Passing:
    def __init__(self, inner):
        self.inner, self.is_on = inner, True

    def step(self):
        self.inner.step()

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class PassingSubclass(Passing, optim.Optimizer):
    param_groups = property(lambda self: self.inner.param_groups)
    state = property(lambda self: self.inner.state)


class Slow(Passing):
    """Its slow weights are in a list, in the order of the parameters."""

    def __init__(self, inner):
        super().__init__(inner)
        self.count, self.fast = 0, inner.param_groups[0]["params"]
        self.slow = [parameter.detach().clone() for parameter in self.fast]

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        if self.count % 2 == 0:
            for fast, slow in zip(self.fast, self.slow, strict=True):
                fast.copy_(slow.lerp_(fast, 0.5))


class Each:
    """It has an optimizer for each parameter, and no state_dict."""

    def __init__(self, parameters, kind=optim.Adam):
        self.by_parameter = {parameter: kind([parameter], 0.1) for parameter in parameters}

    def step(self):
        for inner in self.by_parameter.values():
            inner.step()

    def zero_grad(self):
        for inner in self.by_parameter.values():
            inner.zero_grad()


class Container(optim.Optimizer):
    def __init__(self, parameters, kind=optim.Adam):
        self.all = [
            kind([parameter for parameter in parameters if parameter.ndim == 2], 0.1),
            optim.RMSprop([parameter for parameter in parameters if parameter.ndim == 1]),
        ]
        super().__init__(parameters, {})

    def step(self):
        for inner in self.all:
            inner.step()

    def state_dict(self):
        raise AssertionError("a container's may take a step, as DCP's does")


class Masters(Passing):
    def __init__(self, parameters):
        self.halves = parameters
        self.masters = [parameter.detach().double() for parameter in parameters]
        super().__init__(optim.Adam(self.masters, 0.1))

    @torch.no_grad()
    def step(self):
        for half, master in zip(self.halves, self.masters, strict=True):
            master.grad, half.grad = half.grad.double(), None
        self.inner.step()
        for half, master in zip(self.halves, self.masters, strict=True):
            half.copy_(master)


class Basis:
    __slots__ = ("age", "direction")

    def __init__(self, gradient):
        self.direction, self.age = gradient.sign(), 0

    def project(self, gradient):
        self.age += 1
        return gradient * self.direction / self.age


class Projecting(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            slots = self.state[parameter]
            if not slots:
                slots["basis"] = Basis(parameter.grad)
            parameter -= slots["basis"].project(parameter.grad)


class Scattered(optim.SGD):
    """It keeps state in every kind of attribute, and in none of its slots."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1)
        self.sums, self.seen = defaultdict(lambda: 0), set()
        self.noise, self.log = torch.Generator(), logging.getLogger(__name__)
        self.noise.manual_seed(0)
        self.defaults["calls"] = 0

    @torch.no_grad()
    def step(self):
        self.defaults["calls"] += 1
        self.last = getattr(self, "last", 0.0) + torch.rand((), generator=self.noise)
        for parameter in self.param_groups[0]["params"]:
            self.sums[id(parameter)] += parameter.grad * self.last * (parameter in self.seen)
            self.seen.add(parameter)
            parameter -= self.sums[id(parameter)] / self.defaults["calls"]


def adam(parameters, kind=optim.Adam):
    return kind(parameters, 0.1)


HOLDING_ADAM = {
    "slots of its own": Averaging,
    "no subclass": lambda *arguments: Passing(adam(*arguments)),
    "subclass": lambda *arguments: PassingSubclass(adam(*arguments)),
    "slow weights": lambda *arguments: Slow(adam(*arguments)),
    "nested": lambda *arguments: Passing(PassingSubclass(Averaging(*arguments))),
    "dict": Each,
    "list": Container,
}
BOUND_BY_NAME = HOLDING_ADAM | {"helpers": Projecting, "attributes": Scattered}
ALL = BOUND_BY_NAME | {"master weights": Masters}


def build(seed, make, order=1):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    return {"model": model, "optimizer": make(list(model.parameters())[::order])}


def train(state, steps=3):
    for _ in range(steps):
        state["model"].zero_grad()
        state["model"](torch.eye(3)).sin().sum().backward()
        state["optimizer"].step()
    return state


def later(state):
    return bits(train(state)["model"])


@pytest.mark.parametrize("suffix", ["", ".pt"])
@pytest.mark.parametrize("name", ALL)
def test_it_resumes_and_rolls_back_bit_for_bit(tmp_path, name, suffix):
    path = tmp_path / f"saved{suffix}"
    relume.save(path, saved := train(build(0, ALL[name])))
    expected = later(saved)
    assert expected == later(train(build(0, ALL[name])))
    for target in (build(1, ALL[name]), saved):
        assert later(relume.restore(path, target)) == expected


@pytest.mark.parametrize("name", BOUND_BY_NAME)
def test_its_state_follows_the_parameters(path, name):
    relume.save(path, saved := train(build(0, ALL[name])))
    assert later(relume.restore(path, build(1, ALL[name], order=-1))) == later(saved)


@pytest.mark.parametrize("name", HOLDING_ADAM)
def test_another_class_inside_is_refused_before_any_change(path, name):
    relume.save(path, train(build(0, ALL[name])))

    def other():
        return build(1, lambda parameters: ALL[name](parameters, optim.RAdam))

    with pytest.raises(relume.ContractError, match=r"optim.Adam'.*RAdam"):
        relume.restore(path, target := other())
    assert later(target) == later(other())


@pytest.mark.parametrize("name", HOLDING_ADAM)
def test_other_parameters_inside_are_refused(path, name):
    relume.save(path, train(build(0, ALL[name])))
    with pytest.raises(relume.ContractError, match=r"unexpected.*model/0.weight"):
        relume.restore(path, build(1, lambda parameters: ALL[name](parameters[1:])))


@pytest.mark.parametrize(
    "names", [*itertools.permutations(["plain", "no subclass", "subclass"], 2)], ids=" to ".join
)
def test_a_wrapper_with_no_state_comes_and_goes(path, names):
    before, now = ((ALL | {"plain": adam})[name] for name in names)
    relume.save(path, saved := train(build(0, before)))
    assert later(relume.restore(path, build(1, now))) == later(saved)


@pytest.mark.parametrize("order", [1, -1])
def test_a_wrapper_with_state_does_not_come_or_go_in_silence(path, order):
    before, now = [adam, ALL["slow weights"]][::order]
    relume.save(path, train(build(0, before)))
    with pytest.warns(relume.InexactWarning, match="Slow"):
        relume.restore(path, build(1, now))


def test_two_wrappers_of_one_class_keep_their_own_attributes(path):
    def twice(parameters):
        return Passing(Passing(adam(parameters)))

    (saved := build(0, twice))["optimizer"].is_on = False
    relume.save(path, saved)
    outer = relume.restore(path, build(1, twice))["optimizer"]
    assert (outer.is_on, outer.inner.is_on) == (False, True)


def test_a_kept_option_holds_for_the_optimizer_inside_too(path):
    relume.save(path, train(build(0, Averaging)))
    (target := build(1, Averaging))["optimizer"].param_groups[0]["lr"] = 0.7
    relume.restore(path, target, keep=["optimizer/param_groups/*/lr"])
    assert target["optimizer"].inner.param_groups[0]["lr"] == 0.7


def test_the_optimizer_inside_may_be_an_item_too(path):
    def with_inner(state):
        return state | {"inner": state["optimizer"].inner}

    relume.save(path, saved := with_inner(train(build(0, Averaging))))
    for target in (with_inner(build(1, Averaging)), with_inner(train(build(1, Averaging)))):
        relume.restore(path, target)
    assert later(target) == later(saved)


def save_with_torch(path, state):
    torch.save({name: item.state_dict() for name, item in state.items()}, path)


def test_a_torch_file_that_lacks_the_optimizer_inside_is_warned_of(path):
    save_with_torch(path, train(build(0, Averaging)))
    with pytest.warns(relume.InexactWarning) as told:
        relume.restore(path, build(1, Averaging))
    assert "lacks the state of the optimizer inside" in str(told[-1].message)


def test_a_wrapper_takes_its_own_bare_state_dict_but_not_that_of_another_class(path):
    saved = train(build(0, ALL["no subclass"]))
    relume.save(path, saved | {"optimizer": saved["optimizer"].state_dict()})
    assert later(relume.restore(path, build(1, ALL["no subclass"]))) == later(saved)
    with pytest.raises(relume.ContractError, match="another class"):
        relume.restore(path, build(1, lambda parameters: Passing(optim.SGD(parameters))))


@pytest.mark.parametrize("name", ["no subclass", "subclass"])
def test_torch_loads_a_wrapper_from_a_pt_file(tmp_path, name):
    relume.save(path := tmp_path / "saved.pt", saved := train(build(0, ALL[name])))
    target = build(1, ALL[name])
    for key, state in torch.load(path).items():
        target[key].load_state_dict(state)
    assert later(target) == later(saved)


def test_an_object_among_the_slots_of_a_torch_file_needs_trust(path, monkeypatch):
    warnings.filterwarnings("ignore", ".*bound by position")
    # pickle finds a class through its module, which pytest does not list under that name.
    monkeypatch.setattr(Basis, "__module__", "__main__")
    monkeypatch.setattr("__main__.Basis", Basis, raising=False)
    save_with_torch(path, saved := train(build(0, Projecting)))
    with pytest.raises(relume.UntrustedError, match=r"state/\d/basis.*Basis.*trust=True") as caught:
        relume.restore(path, build(1, Projecting))
    assert not caught.value.modified
    relume.restore(path, build(1, Projecting), keep=["**/basis"])
    assert later(relume.restore(path, build(1, Projecting), trust=True)) == later(saved)


def test_only_a_class_of_the_optimizers_own_package_is_made(path, monkeypatch):
    relume.save(path, train(build(0, Projecting)))
    monkeypatch.setattr(Basis, "__module__", "elsewhere")
    with pytest.raises(relume.ContractError, match="take one step"):
        relume.restore(path, build(1, Projecting))
    target = relume.restore(path, train(build(1, Projecting), 1))
    assert {slots["basis"].age for slots in target["optimizer"].state.values()} == {3}


def test_an_attribute_that_cannot_be_stored_is_named(path):
    state = build(0, adam)
    state["optimizer"].ticks = itertools.count()
    with pytest.warns(relume.InexactWarning, match="optimizer: its 'ticks' is a count"):
        relume.save(path, state)


def test_the_configuration_and_the_place_in_the_job_stay_the_targets(path):
    def placed(size):
        state = build(0, adam)
        own = {"world_size": size, "rank": size - 1, "options": Namespace(out=size), "count": size}
        vars(state["optimizer"]).update(own, config={"epochs": size})
        return state

    relume.save(path, placed(2))
    got = relume.restore(path, placed(4))["optimizer"]
    assert (got.world_size, got.rank, got.options.out, got.config) == (4, 3, 4, {"epochs": 4})
    assert got.count == 2


def test_tensors_that_may_count_on_the_order_are_warned_of(path):
    state = build(0, adam)
    state["optimizer"].flat = torch.ones(24)
    relume.save(path, state)
    with pytest.warns(relume.InexactWarning, match="saved order"):
        relume.restore(path, build(1, adam, order=-1))


def test_a_trainer_is_not_taken_for_an_optimizer(path):
    @dataclass
    class Trainer:
        model: nn.Module
        optimizer: optim.Optimizer

        def step(self):
            train(vars(self))

    relume.save(path, Trainer(**(saved := train(build(0, adam)))))
    assert later(relume.restore(path, build(1, adam))) == later(saved)


def resume_zero(path):
    def make(parameters):
        return Passing(ZeroRedundancyOptimizer(parameters, optim.Adam, lr=0.1))

    saved = train(build(0, make))
    saved["optimizer"].inner.count = 5
    relume.save(path, saved)
    target = relume.restore(path, build(1, make))
    plain = relume.restore(path, build(1, adam))
    expected = later(saved)
    dist.barrier()
    return later(target) == expected == later(plain) and target["optimizer"].inner.count == 5


def resume_sharded(path):
    def sharded(seed, make):
        model = fully_shard(build(seed, adam)["model"], mesh=init_device_mesh("cpu", (2,)))
        if not GLOO_AVERAGES:
            model.register_forward_hook(halve_gradient)
        return {"model": model, "optimizer": make(list(model.parameters()))}

    def halve_gradient(module, inputs, output):
        output.register_hook(lambda gradient: gradient / 2)

    for name in ("slots of its own", "slow weights"):
        relume.save(path, saved := train(sharded(0, ALL[name])), overwrite=True)
        whole = relume.restore(path, build(1, ALL[name]))
        target = relume.restore(path, sharded(1, ALL[name]))
        assert later(target) == later(saved)
        weights = saved["model"][0].weight.full_tensor()
        torch.testing.assert_close(train(whole)["model"][0].weight, weights)
    return True


def on_two_ranks(folder):
    return resume_zero(f"{folder}/zero"), resume_sharded(f"{folder}/sharded")


def test_wrappers_go_with_zero_and_with_fsdp(tmp_path):
    assert launch(2, on_two_ranks, str(tmp_path)) == [(True, True)] * 2


def test_slots_that_a_state_dict_leaves_out_come_back(path):
    class Thrifty(optim.Adam):
        def state_dict(self):
            whole = super().state_dict()
            steps = {key: {"step": slots["step"]} for key, slots in whole["state"].items()}
            return whole | {"state": steps}

    relume.save(path, saved := train(build(0, Thrifty)))
    assert later(relume.restore(path, build(1, Thrifty))) == later(saved)


def test_a_torch_file_does_not_go_into_an_optimizer_of_another_layout(path):
    class Nesting(Averaging):
        def state_dict(self):
            return {"inner": self.inner.state_dict()}

    save_with_torch(path, train(build(0, adam)))
    with pytest.raises(relume.ContractError, match="torch's layout"):
        relume.restore(path, build(1, Nesting))


def test_a_checkpoint_with_no_attributes_leaves_them_as_they_are(path):
    state = train(build(0, adam))
    relume.save(path, state)
    (target := build(1, adam))["optimizer"].count = 7
    assert later(relume.restore(path, target)) == later(state) and target["optimizer"].count == 7


def test_the_rates_in_a_container_can_be_kept(path):
    relume.save(path, train(build(0, Container)))
    (target := build(1, Container))["optimizer"].all[0].param_groups[0]["lr"] = 0.7
    inner = relume.restore(path, target, keep=["optimizer/**/*lr"])["optimizer"].all[0]
    assert inner.param_groups[0]["lr"] == 0.7 and len(inner.state) == 2
