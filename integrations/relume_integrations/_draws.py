"""Snapshots of the generators that decide a data order, so that a trainer's epoch can be replayed.

A snapshot is a tree that a state may hold. Unlike `relume.RNG`, it is of an earlier moment.
"""

import random
import sys
from typing import Any

import numpy as np

Draws = dict[str, Any]


def take_draws() -> Draws:
    """Give the states of the global generators of Python, NumPy, and torch on the CPU."""
    version, words, gaussian = random.getstate()
    draws = {
        "python": (version, np.array(words, np.uint32), gaussian),
        "numpy": np.random.get_state(),
    }
    if torch := sys.modules.get("torch"):
        draws["torch"] = (torch.get_rng_state().numpy(),)
    return draws


def set_draws(draws: Draws) -> None:
    version, words, gaussian = draws["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    np.random.set_state(draws["numpy"])
    if "torch" in draws and (torch := sys.modules.get("torch")):
        torch.set_rng_state(torch.tensor(draws["torch"][0], device="cpu"))


def differing(first: Draws, second: Draws) -> set[str]:
    """Name the generators that are not in the same state in both."""
    names = first.keys() & second.keys()
    return {name for name in names if not all(map(np.array_equal, first[name], second[name]))}
