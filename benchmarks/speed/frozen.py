"""A torch model that is 99% frozen: what its saves write, how long they take, and their space."""

from functools import partial
from itertools import count
from pathlib import Path
from statistics import median

import safetensors.torch
import states
import targets
import torch
from contenders import plain_copy
from timing import Timings, counted, emptied, files, sync

import relume

DURABLE, STALL = "99% frozen, durable save", "99% frozen, stall"
WARM_UP = 3
"""The first two saves of a run each write everything."""


def _model(device: str) -> torch.nn.Module:
    def parameters(arrays: states.Arrays) -> torch.nn.ParameterDict:
        tensors = {name: torch.tensor(array, device=device) for name, array in arrays.items()}
        return torch.nn.ParameterDict(tensors)

    base = parameters(states.large()).requires_grad_(False)
    size = sum(weight.numel() for weight in base.values()) // 99 // 48
    adapters = parameters({f"adapter{i}": states.random(size) for i in range(48)})
    return torch.nn.ModuleDict({"base": base, "adapters": adapters})


def measure(folder: Path, rounds: int, device: str) -> Timings:
    model, timings, steps = _model(device), Timings(), count(1)
    state, weights, adapters = {"model": model}, model.state_dict(), [*model.adapters.values()]
    whole, changed = (sum(x.nbytes for x in part) for part in (weights.values(), adapters))
    copy, other, written = plain_copy(weights, device), emptied(folder) / "other", []

    def train() -> int:
        with torch.no_grad():
            for adapter in adapters:
                adapter += 1
        return next(steps)

    def save_all() -> None:
        safetensors.torch.save_file(weights, other / "state")
        sync(other)

    with relume.Run(folder / "run") as run, relume.Run(folder / "omitting") as omitting:

        def save(step: int) -> None:
            run.save(step, state)
            run.wait()

        for _ in range(WARM_UP):
            save(train())
            omitting.save(train(), state, omit=["model/base"])
        for _ in range(20 - WARM_UP):
            step = train()
            written.append(
                counted("wchar", partial(timings.time, DURABLE, "relume", partial(save, step)))
            )
        sizes = {file.stat().st_ino: file.stat().st_size for file in files(folder / "run")}
        for _ in range(rounds):
            emptied(other)
            timings.time(DURABLE, "safetensors", save_all)
            timings.time(STALL, "relume", partial(run.save, train(), state))
            run.wait()
            with_omit = partial(omitting.save, train(), state, omit=["model/base"])
            timings.time(STALL, "relume with omit=", with_omit)
            omitting.wait()
            timings.time(STALL, "a plain copy", copy)
    timings.show()
    speed = timings.ratio(DURABLE, "safetensors")
    targets.at_least(8, "99% frozen: safetensors' durable save, over ours", speed)
    for target, work, ratio in [
        (1.1, "bytes written, over those that changed", median(written) / changed),
        (2.3, "space for 20 steps, in copies", sum(sizes.values()) / whole),
        (1, "stall, in plain copies", timings.ratio(STALL, "relume", "a plain copy")),
        (1, "stall with omit=", timings.ratio(STALL, "relume with omit=", "a plain copy")),
    ]:
        targets.at_most(target, f"99% frozen: {work}", ratio)
    return timings
