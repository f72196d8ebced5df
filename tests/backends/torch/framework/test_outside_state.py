"""State that others put on a module or a tensor, or that is behind a hook or a schedule."""

import dataclasses
from collections import Counter

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ConstantLR, LambdaLR, SequentialLR

import relume

pytestmark = pytest.mark.filterwarnings("error::relume.InexactWarning")


class Mixing:
    def __init__(self):
        self.share = 0.0


class Net(nn.Module):
    def __init__(self, classes=2):
        super().__init__()
        self.head, self.dropout = nn.Linear(2, classes), nn.Dropout(0)
        self.norm, self.mixing, self.routed = nn.BatchNorm1d(2), Mixing(), Counter()
        self.beta = 0.0
        self.classes, self.phase, self._gain, self.is_frozen = classes, "warm", 1, False

    def forward(self, x):
        if self.phase == "warm" and not self.is_frozen:
            x = x * self._gain * self.mixing.share
        return self.head(self.dropout(self.norm(x)))

    def freeze(self):
        self.is_frozen = True

    def anneal(self, step):
        self.beta = step / 10

    def loss(self, divergence):
        return self.beta * divergence


def assign(model, name, value):
    *owners, last = name.split(".")
    for owner in owners:
        model = getattr(model, owner)
    setattr(model, last, value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", 0.5),
        ("dropout.p", 0.5),
        ("norm.momentum", None),
        ("is_frozen", True),
        ("beta", 0.5),
        ("phase", "main"),
        ("_gain", 2),
        ("routed", Counter(a=1)),
        ("mixing.share", float("inf")),
        ("head.weight.lr_scale", 0.5),
        ("head.weight.ema", torch.ones(2, 2)),
        ("norm.running_mean.updates", 3),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_outside_code_assigns_is_named_unless_it_is_set_again(path, name, value):
    assign(model := Net(), name, value)
    relume.save(path, {"model": model})
    with pytest.warns(relume.InexactWarning, match=rf"model: .*differ: {name} was [^;]*\. Set"):
        relume.restore(path, {"model": Net()})
    assign(target := Net(), name, value)
    relume.restore(path, {"model": target})


def test_extra_state_can_carry_them(path):
    class Carrying(Net):
        def get_extra_state(self):
            return [self.dropout.p, getattr(self.head.weight, "ema", None)]

        def set_extra_state(self, state):
            self.dropout.p, self.head.weight.ema = state

    (model := Carrying()).set_extra_state([0.5, torch.ones(2)])
    relume.save(path, model)
    assert relume.restore(path, Carrying()).dropout.p == 0.5


def test_so_can_an_object_that_loads_after_the_model(path):
    class Schedule:
        def __init__(self, model):
            self.model = model

        def state_dict(self):
            return {"p": self.model.dropout.p, "table": getattr(self.model, "table", None)}

        def load_state_dict(self, state):
            self.model.dropout.p, self.model.table = state["p"], state["table"]

    def make():
        return {"model": (model := Net()), "schedule": Schedule(model)}

    (state := make())["schedule"].load_state_dict({"p": 0.5, "table": torch.ones(2)})
    relume.save(path, state)
    assert relume.restore(path, make())["model"].dropout.p == 0.5


def test_modes_marks_and_another_architecture_are_not_named(path):
    (model := Net().eval()).gradient_checkpointing = True
    model._is_prepared = model.head.weight._is_initialized = True
    model.folder, model.start_time, model.local_rank = "runs/a", 1.5, 3
    relume.save(path, model)
    relume.restore(path, Net())
    relume.restore(path, Net(classes=3), keep=["head"])


def test_a_flag_that_guards_the_first_batchs_weights_is_named(path):
    class ActNorm(nn.Linear):
        is_set = False

        def forward(self, x):
            if not self.is_set:
                self.bias.data.copy_(-x)
                self.is_set = True
            return self

    relume.save(path, ActNorm(1, 1)(torch.ones(1)))
    with pytest.warns(relume.InexactWarning, match="is_set was True, and is False"):
        relume.restore(path, ActNorm(1, 1))


def test_an_attribute_of_a_tensor_in_no_model_is_named_unless_the_state_has_it(path):
    def make(value):
        (weight := nn.Parameter(torch.full((2,), value))).ema = torch.full((2,), value)
        return {"weight": weight, "optimizer": torch.optim.SGD([weight]), "ema": weight.ema}

    relume.save(path, make(1.0))
    assert relume.restore(path, make(0.0))["weight"].tolist() == [1, 1]
    with pytest.warns(relume.InexactWarning, match="weight: .*ema was a tensor.*in the state too"):
        relume.restore(path, {"weight": make(0.0)["weight"]})


@dataclasses.dataclass
class Plateau:
    factor: float = 1.0

    def rate(self, *arguments):
        return self.factor


def in_sequence(state, function):
    parts = [ConstantLR(state["optimizer"]), LambdaLR(state["optimizer"], function)]
    state["scheduler"] = SequentialLR(state["optimizer"], parts, [1])


PLACES = {
    "schedule": lambda state, f: state.update(scheduler=LambdaLR(state["optimizer"], f)),
    "inner schedule": in_sequence,
    "attribute": lambda state, f: setattr(state["model"], "heat", f),
    "forward hook": lambda state, f: state["model"].register_forward_hook(f),
    "gradient hook": lambda state, f: state["model"].bias.register_post_accumulate_grad_hook(f),
    "step hook": lambda state, f: state["optimizer"].register_step_pre_hook(f),
}


@pytest.mark.parametrize("place", PLACES)
def test_the_object_of_a_method_is_named_unless_the_state_has_it(path, place):
    def make(plateau):
        state = {"model": (model := nn.Linear(1, 1))}
        state["optimizer"] = torch.optim.SGD(model.parameters())
        PLACES[place](state, plateau.rate)
        return state

    relume.save(path, make(saved := Plateau(0.5)) | {"plateau": saved})
    with pytest.warns(relume.InexactWarning, match="factor was 0.5, and is 1.0; .* in the state"):
        relume.restore(path, make(Plateau()))
    relume.restore(path, make(fresh := Plateau()) | {"plateau": fresh})


def test_a_size_that_grew_with_the_weights_is_not_named(path):
    class Resizable(nn.Module):
        def __init__(self):
            super().__init__()
            self.vocab_size, self.embed = 3, nn.Embedding(3, 2)

        def add_token(self):
            self.vocab_size += 1
            self.embed = nn.Embedding(self.vocab_size, 2)
            return self

    relume.save(path, saved := Resizable())
    grown = relume.restore(path, Resizable().add_token(), grow=["embed"])
    assert torch.equal(grown.embed.weight[:3], saved.embed.weight)
