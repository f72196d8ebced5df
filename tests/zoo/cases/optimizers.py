"""Other libraries' optimizers and schedulers, and the wrappers that they put around torch's.

Of pytorch_optimizer's plain optimizers it runs a seeded sample, or all with RELUME_ZOO=all.
"""

import os
import random
from functools import partial
from importlib import import_module

import pytorch_optimizer as po
import torch
from pytorch_optimizer.optimizer import OPTIMIZERS
from torch import nn, optim

import relume
from zoo_cases import Case


def network(width=8, *, bias=True):
    return nn.Sequential(nn.Linear(width, width, bias), nn.Tanh(), nn.Linear(width, 4, bias))


def loss_of(model):
    weight = next(model.parameters())
    return (model(torch.randn(16, weight.shape[1], dtype=weight.dtype)) - 1).square().mean()


def state_with(make, schedule=None, **options):
    """`make` takes the model and gives the optimizer, and `schedule` takes that."""
    model = network(**options)
    state = {"model": model, "optimizer": make(model), "rng": relume.RNG()}
    return state | ({"scheduler": schedule(state["optimizer"])} if schedule else {})


def on_parameters(kind, *arguments, **options):
    return lambda model: kind(model.parameters(), *arguments, **options)


def around_adam(kind, **options):
    return lambda model: kind(optim.Adam(model.parameters(), 0.01), **options)


def backward(state, **options):
    state["optimizer"].zero_grad()
    loss = loss_of(state["model"])
    loss.backward(**options)
    return loss


def step(state):
    backward(state)
    state["optimizer"].step()
    if "scheduler" in state:
        state["scheduler"].step()


def step_with_closure(state):
    backward(state)
    state["optimizer"].step(torch.enable_grad()(partial(backward, state)))


def step_with_hessian(state):
    parameters = list(state["model"].parameters())
    gradients = torch.autograd.grad(loss_of(state["model"]), parameters, create_graph=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def step_and_stay_in_training(state):
    state["optimizer"].train()
    step(state)


def step_and_evaluate(state):
    step_and_stay_in_training(state)
    state["optimizer"].eval()


def case(library, name, make, train=step, *, row="", schedule=None, **options):
    return Case(library, name, partial(state_with, make, schedule, **options), train, row=row)


# Accelerate and Fabric


def make_accelerated():
    from accelerate import Accelerator

    state = state_with(on_parameters(optim.AdamW), partial(optim.lr_scheduler.StepLR, step_size=2))
    names = "model", "optimizer", "scheduler"
    prepared = Accelerator(cpu=True).prepare(*(state[name] for name in names))
    return state | dict(zip(names, prepared, strict=True))


def make_with_fabric():
    from lightning.fabric import Fabric
    from lightning.fabric.plugins.environments import LightningEnvironment

    random.seed(0)  # Importing Lightning draws from it.
    state = state_with(on_parameters(optim.AdamW))
    fabric = Fabric(accelerator="cpu", plugins=[LightningEnvironment()])
    state["model"], state["optimizer"] = fabric.setup(state["model"], state["optimizer"])
    return state | {"scheduler": optim.lr_scheduler.StepLR(state["optimizer"], 2)}


CASES = [
    Case("accelerate", "prepared `AdamW` and `StepLR`", make_accelerated, step),
    Case("Fabric", "`AdamW` from `setup`, and its `StepLR`", make_with_fabric, step),
]


# Slots of few bits, which only large parameters get


def imported(module, name):
    return lambda *arguments, **options: getattr(import_module(module), name)(*arguments, **options)


def step_eagerly(state):
    with torch.compiler.set_stance("force_eager"):
        step(state)


CASES += [
    case(library, f"`{name}`", on_parameters(imported(module, name)), step_eagerly, width=64)
    for library, module, names in [
        ("bitsandbytes", "bitsandbytes.optim", ["Adam8bit", "Lion8bit"]),
        ("torchao", "torchao.optim", ["AdamW8bit", "AdamW4bit", "AdamWFp8"]),
    ]
    for name in names
]


# schedulefree, whose modes change the weights

SCHEDULE_FREE = {
    "AdamWScheduleFree": on_parameters(imported("schedulefree", "AdamWScheduleFree")),
    "RAdamScheduleFree": on_parameters(imported("schedulefree", "RAdamScheduleFree")),
    "SGDScheduleFree": on_parameters(imported("schedulefree", "SGDScheduleFree"), 0.1),
    "ScheduleFreeWrapper": lambda model: imported("schedulefree", "ScheduleFreeWrapper")(
        optim.SGD(model.parameters(), 0.1, 0.5)
    ),
}
CASES += [
    case("schedulefree", f"`{name}` in {mode}", make, train, row=f"`{name}`, in both modes")
    for name, make in SCHEDULE_FREE.items()
    for mode, train in {"train": step_and_stay_in_training, "eval": step_and_evaluate}.items()
]


# pytorch_optimizer


def with_muon_groups(kind):
    def make(model):
        matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
        others = [parameter for parameter in model.parameters() if parameter.ndim != 2]
        return kind([{"params": matrices, "use_muon": True}, {"params": others, "use_muon": False}])

    return make


def step_fused(state):
    state["optimizer"].fused_backward(loss_of(state["model"]), 0.01)


def step_with_loss(state):
    loss = backward(state).item()
    state["optimizer"].step(lambda: loss)


def step_with_two_losses(state):
    state["optimizer"].pc_backward([loss_of(state["model"]) for _ in range(2)])
    state["optimizer"].step()


def make_gsam(model):
    base = optim.Adam(model.parameters())
    rates = po.CosineScheduler(base, t_max=20, max_lr=0.1, min_lr=0.01, init_lr=0.1)
    radius = po.ProportionScheduler(rates, max_lr=0.1, min_lr=0.01, max_value=0.1, min_value=0.01)
    return po.GSAM(model.parameters(), base, model, radius)


def step_gsam(state):
    optimizer, rows = state["optimizer"], torch.randn(16, 8)
    optimizer.set_closure(nn.MSELoss(), rows, rows[:, :4])
    optimizer.step()
    optimizer.rho_scheduler.lr_scheduler.step()
    optimizer.update_rho_t()


def make_half_precision(model):
    return po.SafeFP16Optimizer(optim.Adam(model.bfloat16().parameters(), 0.01))


def step_half_precision(state):
    state["optimizer"].zero_grad()
    state["optimizer"].backward(loss_of(state["model"]))
    state["optimizer"].step()


WRAPPERS = {
    "Lookahead": (around_adam(po.Lookahead, k=5), step),
    "OrthoGrad": (around_adam(po.OrthoGrad), step),
    "PCGrad": (around_adam(po.PCGrad), step_with_two_losses),
    "SafeFP16Optimizer": (make_half_precision, step_half_precision),
    "ScheduleFreeWrapper": (around_adam(po.ScheduleFreeWrapper), step_and_stay_in_training),
    "TRAC": (around_adam(po.TRAC), step),
    "SAM": (on_parameters(po.SAM, optim.Adam), step_with_closure),
    "FriendlySAM": (on_parameters(po.FriendlySAM, optim.Adam), step_with_closure),
    "GSAM": (make_gsam, step_gsam),
    "LookSAM": (on_parameters(po.LookSAM, optim.Adam, k=3), step_with_closure),
    "WSAM": (lambda model: po.WSAM(model, model.parameters(), optim.Adam), step_with_closure),
}
NEED_A_PROCESS_GROUP = {"demo", "distributedmuon"}
"""tests/zoo/test_optimizers.py has these."""
ALWAYS = {"adalomo", "adashift", "conda", "magma", "scalableshampoo", "soap", "spam"}
"""Each keeps its state in a way of its own."""


def plain_case(name):
    kind, train, options = OPTIMIZERS[name], step, {}
    make = on_parameters(kind)
    match name:
        case "adago" | "adamuon" | "muon" | "muonclip" | "normuon":
            make = with_muon_groups(kind)
        case "adahessian" | "sophiah":
            train = step_with_hessian
        case "adalomo" | "lomo":
            make, train = kind, step_fused
        case "adammini":
            make = kind
        case "adashift":
            make = on_parameters(kind, keep_num=2)
        case "alig":
            train = step_with_loss
        case "bsam":
            make, train = on_parameters(kind, num_data=16), step_with_closure
        case "lbfgs":
            make, train = on_parameters(kind, lr=0.1, max_iter=2), step_with_closure
        case "ranger21":
            make = on_parameters(kind, num_iterations=20)
        case "spectralsphere":
            options = {"bias": False}
    row = "every optimizer that `load_optimizer` knows"
    return case("pytorch_optimizer", f"`{kind.__name__}`", make, train, row=row, **options)


def chosen():
    names = sorted(OPTIMIZERS.keys() - NEED_A_PROCESS_GROUP)
    if os.environ.get("RELUME_ZOO") == "all":
        return names
    return sorted(ALWAYS.union(random.Random(0).sample(names, 16)))


CASES += [plain_case(name) for name in chosen()]
CASES += [case("pytorch_optimizer", f"`{name}`", *parts) for name, parts in WRAPPERS.items()]
