"""What each way to save costs a training loop, in any framework."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import states
from timing import Timings, emptied

ROUNDS = 3
SECONDS_OF_TRAINING = 2
"""After each save. A write that lasts longer is not counted in full."""


@dataclass
class Saver:
    start: Callable[[int], object]
    wait: Callable[[], object]


def shrunk_state(shrink: int) -> states.Arrays:
    """The 1.49 GB state, with each first axis so many times shorter."""
    generator = np.random.default_rng(0)
    return {
        f"{part}_{name}": generator.random((-(-rows // shrink), *rest), np.float32)
        for part in ("weight", "mean", "variance")
        for name, (rows, *rest) in states.GPT2_SHAPES.items()
    }


def time_saves(
    savers: dict[str, Saver], train: Callable[[], object], scratch: Path, shrink: int
) -> Timings:
    """`train` takes a step that changes the whole state, and returns when the device is done."""
    train()
    began, steps = time.perf_counter(), 0
    while time.perf_counter() - began < SECONDS_OF_TRAINING / shrink:
        train()
        steps += 1
    timings, numbers = Timings(), itertools.count(1)
    for turn in range(ROUNDS + 1):
        stall = "stall of a steady save" if turn else "stall of the first save"
        unbroken = _seconds_of(train, steps)
        for name, saver in savers.items():
            emptied(scratch)
            timings.time(stall, name, lambda saver=saver: saver.start(next(numbers)))
            lost = timings.seconds[stall][name][-1] + _seconds_of(train, steps) - unbroken
            if turn:
                timings.seconds["training time lost for a save"][name].append(lost)
            saver.wait()
    return timings


def _seconds_of(train: Callable[[], object], steps: int) -> float:
    began = time.perf_counter()
    for _ in range(steps):
        train()
    return time.perf_counter() - began
