"""Objects whose stored form has grown since the first release, within format version 1.

Each state is built trained, to save, or fresh, to restore into. The checkpoints name the classes
of this module. Running it writes any that is not there yet; those that are must never change.
The first release wrote those in tests/version1, and the second those in tests/version1_extended.
"""

import dataclasses
import datetime
import enum
import random
from pathlib import Path

import numpy as np
import torch
from torch import nn

import relume
from version1_states import FOLDER, WEIGHT

EXTENDED = FOLDER.with_name("version1_extended")
FILES = {"config.json": b'{"width": 3}', "tokenizer/vocab.txt": b"cat\ndog\n"}
RECORDS = np.array([(1, 0.5), (2, 1.5)], [("id", "<i4"), ("score", "<f8")])


@dataclasses.dataclass
class Meter:
    width: int

    def __post_init__(self):
        self.count, self.total = 0, np.zeros(2)


class Phase(enum.Enum):
    WARM = 1


class History(list):
    best = None


class Cursor:
    def __init__(self, position):
        self.position = position

    def get_state(self):
        return self.position

    def set_state(self, position):
        self.position = position


class TwoPass(torch.optim.Optimizer):
    """It has an optimizer inside, and a count that its `state_dict` leaves out."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.SGD(self.param_groups, lr=0.25, momentum=0.5)
        self.param_groups, self.passes = self.inner.param_groups, 0

    def step(self):
        self.passes += 2
        self.inner.step()


class Scaled(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes"], self.scale

    @classmethod
    def __tensor_unflatten__(cls, parts, scale, size, stride):
        return cls(parts["codes"], scale)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        assert function is torch.ops.aten.detach.default
        return cls(args[0].codes, args[0].scale)


def plain_objects(trained):
    meter = Meter(2 * trained)
    meter.count, meter.total = 7 * trained, meter.total + trained
    return {
        "meter": meter,
        "records": RECORDS.copy() if trained else np.zeros_like(RECORDS),
        "python": random.Random(7 * trained),
        "numpy": np.random.default_rng(7 * trained),
    }


def later_objects(trained):
    history = History([0.5] * trained)
    history.best = 0.5 * trained
    return plain_objects(trained) | {
        "history": history,
        "by_phase": {Phase.WARM: 3 * trained},
        "cursor": Cursor(9 * trained),
        "began": datetime.date(2000, 1, 2) if trained else None,
        "columns": np.asfortranarray(WEIGHT) if trained else None,
    }


def stepped(kind, trained):
    model = nn.Linear(3, 5, bias=False)
    optimizer = kind(model.parameters())
    if trained:
        model.weight.grad = torch.tensor(WEIGHT).T.contiguous().T
        optimizer.step()
        model.weight.data.copy_(torch.tensor(WEIGHT))
    return {"model": model, "optimizer": optimizer}


def with_momentum(trained):
    return stepped(lambda parameters: torch.optim.SGD(parameters, 0.25, 0.5), trained)


def loop(trained):
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(range(8), batch_size=2)
    if trained:
        next(iter(loader))
    return {
        "loader": loader,
        "scaler": torch.amp.GradScaler("cpu", init_scale=4.0 if trained else 1.0),
        "generator": torch.Generator().manual_seed(7 * trained),
    }


def later_torch(trained):
    weight = Scaled(torch.tensor([3, 4], dtype=torch.int8) * trained, 0.5 * trained)
    return stepped(TwoPass, trained) | loop(trained) | {"quantised": weight}


def metric(trained):
    import torchmetrics

    best = torchmetrics.MaxMetric()
    if trained:
        best.update(0.75)
    return {"best": best}


def save_run_that_skipped_a_step(path):
    """Step 3 is damaged, and step 4 has noted that."""
    with relume.Run(path) as run:
        for step in (1, 2, 3):
            run.save(step, {"w": WEIGHT * step})
    (data,) = Path(path, "step-3").glob("*.safetensors")
    data.write_bytes(data.read_bytes()[:-1] + b"\xff")
    with relume.Run(path) as run:
        run.resume({"w": WEIGHT.copy()})
        run.save(4, {"w": WEIGHT * 4})


def save_rewound_run(path):
    """Step 3 is abandoned. Step 2 has been saved anew, by a second job."""
    with relume.Run(path, prefix="checkpoint") as run:
        for step in (1, 2, 3):
            run.save(step, {"w": WEIGHT * step}, files=FILES)
        run.rewind(1)
    with relume.Run(path) as run:
        run.resume({"w": WEIGHT.copy()})
        run.save(2, {"w": WEIGHT * -2}, files=FILES, metrics={"loss": 1.5})


def save_run_with_a_frozen_base(path):
    """The later steps have the base in a data file of its own."""
    base = np.arange(4096, dtype=np.float32)
    with relume.Run(path) as run:
        for step in (1, 2, 3, 4):
            run.save(step, {"base": base, "w": WEIGHT * step})


def write_missing():
    states = {
        FOLDER / "objects": plain_objects,
        FOLDER / "loop": loop,
        FOLDER / "state.pt": with_momentum,
        FOLDER / "weights.safetensors": lambda trained: with_momentum(trained)["model"],
        EXTENDED / "objects": later_objects,
        EXTENDED / "torch": later_torch,
        EXTENDED / "metric": metric,
    }
    runs = {
        FOLDER / "run-skipped": save_run_that_skipped_a_step,
        EXTENDED / "run": save_rewound_run,
        EXTENDED / "run-reused": save_run_with_a_frozen_base,
    }
    is_first_release = not hasattr(relume, "InexactWarning")
    for path in states | runs:
        if path.exists() or (path.parent == FOLDER) != is_first_release:
            continue
        if path in states:
            relume.save(path, states[path](True))
        else:
            runs[path](path)


if __name__ == "__main__":
    # Under this module's own name, which the checkpoints store.
    from version1_objects import write_missing

    write_missing()
