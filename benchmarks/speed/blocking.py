"""A durable save, a cold restore and a warm restore, in one process."""

from functools import partial
from pathlib import Path

import numpy as np
import states
import targets
from contenders import Contender, from_jax, from_tensorflow, from_torch, raw_disk
from floors import CHECK_AND_READ, READ_AND_HASH, read_and_hash
from timing import Timings, emptied, evict, sync, warm

BASELINES = {"Orbax": "relume from JAX", "tf.train": "relume from TF"}
FLOORS = (READ_AND_HASH, CHECK_AND_READ)
SLOW_WITH_SMALL_LEAVES = ("DCP", "Orbax", "tf.train")
"""They take many times as long as the others together, so each gets one round."""


def large(folder: Path, rounds: int, device: str) -> Timings:
    contenders = _contenders(arrays := states.large(), device)
    return _compare("1.49 GB", arrays, folder, [contenders] * rounds, target=1)


def small(folder: Path, rounds: int, device: str) -> Timings:
    contenders = _contenders(arrays := states.small(), device)
    quick = {name: own for name, own in contenders.items() if name not in SLOW_WITH_SMALL_LEAVES}
    return _compare("10,000 leaves", arrays, folder, [contenders] + [quick] * rounds, target=1.2)


def _contenders(arrays: states.Arrays, device: str) -> dict[str, Contender]:
    contenders = raw_disk(arrays) | from_torch(arrays, device)
    if device == "cpu":
        contenders |= read_and_hash(arrays) | from_jax(arrays) | from_tensorflow(arrays)
    return contenders


def _compare(
    label: str,
    arrays: states.Arrays,
    folder: Path,
    rounds: list[dict[str, Contender]],
    *,
    target: float,
) -> Timings:
    """`target` is for the time of safetensors' warm restore over relume's."""
    timings = Timings()
    for contenders in rounds:
        for name, contender in contenders.items():
            # The floors are only those of a warm restore.
            counting = Timings() if name in FLOORS else timings
            save = partial(_save, contender, emptied(folder))
            counting.time(f"{label}, durable save", name, save)
            for cache, prepare, own in (("cold", evict, counting), ("warm", warm, timings)):
                if cache == "warm" and contender.values is None:
                    continue
                contender.scramble()
                prepare(folder)
                own.time(f"{label}, {cache} restore", name, partial(contender.restore, folder))
                _check(name, contender, arrays)
    timings.show(BASELINES)
    work = f"{label}, warm restore"
    targets.at_least(target, f"{work}: safetensors' over ours", timings.ratio(work, "safetensors"))
    for floor in FLOORS:
        if floor in timings.seconds[work]:
            targets.floor(floor, timings.ratio(work, "safetensors", floor))
    return timings


def _save(contender: Contender, folder: Path) -> None:
    contender.save(folder)
    sync(folder)


def _check(name: str, contender: Contender, arrays: states.Arrays) -> None:
    if contender.values:
        values = contender.values()
        if not all(np.array_equal(np.asarray(values[key]), array) for key, array in arrays.items()):
            raise SystemExit(f"{name} restored wrong values")
