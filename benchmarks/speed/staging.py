"""The host copy: when it is ready, what a fork does, and what small leaves and replicas cost."""

import os
import sys
import time
from functools import partial
from pathlib import Path

import floors
import states
import targets
import torch
from contenders import plain_copy
from loops import TorchLoop
from timing import Timings, emptied, proc

import relume
from relume.plugin import capture

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests" / "support"))

from thread_ranks import Job

STALLS = {False: "1.49 GB, stall", True: "LoRA, stall"}
SMALL = "10,000 leaves, stall"
FLOOR = "a bare loop"
CAPTURE = "describing the state anew"
REPLICAS = 4
STEPS_BEFORE_SAVING = 10


def measure(folder: Path, rounds: int, device: str) -> Timings:
    timings = Timings()
    for _ in range(rounds):
        for is_lora in STALLS:
            _first_and_forked(emptied(folder), timings, device, is_lora=is_lora)
        _small_leaves(emptied(folder), timings, device)
    timings.show()
    for work in STALLS.values():
        targets.at_most(2, f"{work}: the first, over a steady one", timings.ratio(work, "first"))
        targets.floor("a plain copy into memory that is ready", timings.ratio(work, FLOOR))
        ratio = timings.ratio(work, "after a fork")
        targets.at_most(2, f"{work}: one after a fork, over a steady one", ratio)
    ratio = timings.ratio(SMALL, "relume", "first")
    targets.at_most(0.33, f"{SMALL}: a steady one, over the first", ratio)
    if FLOOR in timings.seconds[SMALL]:
        targets.floor("look at each tensor, and copy it", timings.ratio(SMALL, FLOOR, "first"))
    targets.floor(f"{CAPTURE}, with no copy", timings.ratio(SMALL, CAPTURE, "first"))
    targets.at_most(
        1, f"host memory for {REPLICAS} replicas, in copies", _replicas(emptied(folder))
    )
    return timings


def _first_and_forked(folder: Path, timings: Timings, device: str, *, is_lora: bool) -> None:
    loop, work = TorchLoop(device, is_lora=is_lora), STALLS[is_lora]
    with relume.Run(folder, keep_last=1) as run:
        run.resume(loop.state)
        for _ in range(STEPS_BEFORE_SAVING):
            loop.step()
        for step, kind in enumerate(["first", "relume", "after a fork"]):
            if kind == "after a fork":
                _fork()
            timings.time(work, kind, partial(run.save, step, loop.state))
            run.wait()
            loop.step()
    timings.time(work, FLOOR, plain_copy(loop.tensors(), device))


def _fork() -> None:
    """Do as a DataLoader does between two epochs."""
    if (child := os.fork()) == 0:
        time.sleep(0.1)
        os._exit(0)
    os.waitpid(child, 0)


def _small_leaves(folder: Path, timings: Timings, device: str) -> None:
    state = {name: torch.tensor(array, device=device) for name, array in states.small().items()}
    with relume.Run(folder, keep_last=1) as run:
        for step, kind in enumerate(["first", "relume", "relume"]):
            torch._foreach_add_(list(state.values()), 1)
            timings.time(SMALL, kind, partial(run.save, step, state))
            run.wait()
    timings.time(SMALL, CAPTURE, partial(capture, state))
    if device == "cpu":
        timings.time(SMALL, FLOOR, floors.look_and_copy(state))


def _replicas(folder: Path) -> float:
    """The ranks are threads that show one state, so all growth of this process is their copies."""
    state = states.large()

    def save(rank: int, group: object) -> relume.Run:
        run = relume.Run(folder, group=group)
        run.save(1, state)
        run.wait()
        return run

    before = proc("VmRSS")
    runs = Job(REPLICAS).run(save)
    grown = (proc("VmRSS") - before) << 10
    for run in runs:
        run.close()
    return grown / sum(array.nbytes for array in state.values())
