"""A durable save, a cold restore and a warm restore, in one process."""

from functools import partial
from pathlib import Path

import numpy as np
import states
import targets
from contenders import Contender, from_jax, from_tensorflow, from_torch, raw_disk
from timing import Timings, emptied, evict, sync, warm

BASELINES = {"Orbax": "relume from JAX", "tf.train": "relume from TF"}


def large(folder: Path, rounds: int, device: str) -> Timings:
    timings = _compare("1.49 GB", states.large(), folder, rounds, device)
    ratio = timings.ratio("1.49 GB, warm restore", "safetensors")
    targets.note("safetensors' warm restore, over ours", ratio, "1")
    return timings


def small(folder: Path, rounds: int, device: str) -> Timings:
    timings = _compare("10,000 leaves", states.small(), folder, rounds, device)
    ratio = timings.ratio("10,000 leaves, warm restore", "safetensors")
    targets.note("10,000 leaves: safetensors' warm restore, over ours", ratio, "1.2")
    return timings


def _compare(label: str, arrays: states.Arrays, folder: Path, rounds: int, device: str) -> Timings:
    contenders = raw_disk(arrays) | from_torch(arrays, device)
    if device == "cpu":
        contenders |= from_jax(arrays) | from_tensorflow(arrays)
    timings = Timings()
    for _ in range(rounds):
        for name, contender in contenders.items():
            timings.time(f"{label}, durable save", name, partial(_save, contender, emptied(folder)))
            for cache, prepare in (("cold", evict), ("warm", warm)):
                if cache == "warm" and contender.values is None:
                    continue
                contender.scramble()
                prepare(folder)
                timings.time(f"{label}, {cache} restore", name, partial(contender.restore, folder))
                _check(name, contender, arrays)
    timings.show(BASELINES)
    return timings


def _save(contender: Contender, folder: Path) -> None:
    contender.save(folder)
    sync(folder)


def _check(name: str, contender: Contender, arrays: states.Arrays) -> None:
    if contender.values:
        values = contender.values()
        if not all(np.array_equal(np.asarray(values[key]), array) for key, array in arrays.items()):
            raise SystemExit(f"{name} restored wrong values")
