"""The host copy: when it is ready, what a fork does, and what small leaves and replicas cost."""

import os
import sys
import time
from functools import partial
from pathlib import Path

import states
import targets
import torch
from loops import TorchLoop
from timing import Timings, emptied, proc

import relume

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests" / "support"))

from thread_ranks import Job

STALL, SMALL = "1.49 GB, stall by the kind of save", "10,000 leaves, stall"
REPLICAS = 4
STEPS_BEFORE_SAVING = 10


def measure(folder: Path, rounds: int, device: str) -> Timings:
    timings = Timings()
    for _ in range(rounds):
        _first_and_forked(emptied(folder), timings, device)
        _small_leaves(emptied(folder), timings, device)
    timings.show()
    for kind in ("first", "after a fork"):
        ratio = timings.ratio(STALL, kind)
        targets.note(f"stall of a save, {kind}, over a steady one's", ratio, "at most 2")
    ratio = timings.ratio(SMALL, "relume", "first")
    targets.note("10,000 leaves: a steady stall, over the first", ratio, "0.33")
    targets.note(f"host memory for {REPLICAS} replicas, in copies", _replicas(emptied(folder)), "1")
    return timings


def _first_and_forked(folder: Path, timings: Timings, device: str) -> None:
    loop = TorchLoop(device, is_lora=False)
    with relume.Run(folder, keep_last=1) as run:
        run.resume(loop.state)
        for _ in range(STEPS_BEFORE_SAVING):
            loop.step()
        for step, kind in enumerate(["first", "relume", "after a fork"]):
            if kind == "after a fork":
                _fork()
            timings.time(STALL, kind, partial(run.save, step, loop.state))
            run.wait()
            loop.step()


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
