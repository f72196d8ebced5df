"""Faults to put a checkpoint through. The tests run a few of each, and `make faults` many.

A trial gives a `Counter` of outcomes. Those in `FAILURES` break a promise.
"""

from collections import Counter

import numpy as np

import relume

FAILURES = ("wrong", "lost", "crashed", "unclear", "debris")


def failures(outcomes: Counter) -> dict:
    return {outcome: n for outcome, n in outcomes.items() if outcome.startswith(FAILURES)}


def make_state(seed, nbytes):
    """Give eight arrays, none of which equals one from another seed."""
    random = np.random.default_rng(seed)
    return {f"w{i}": random.random(nbytes // 32, np.float32) for i in range(8)}


class Relume:
    """The tool under trial. The peers have the same three members."""

    refusal = relume.Error

    def save(self, path, state, overwrite=True):
        relume.save(path, state, overwrite=overwrite, group=False)

    def load(self, path, like):
        return relume.load(path)


def identify(tool, path, states):
    """Give the name of the state that is at the path, or "refused", "unclear" or "wrong"."""
    try:
        found = tool.load(path, next(iter(states.values())))
    except tool.refusal:
        return "refused"
    except Exception:
        return "unclear"
    for name, state in states.items():
        if isinstance(found, dict) and _bits(found) == _bits(state):
            return name
    return "wrong"


def _bits(state):
    arrays = {name: np.asarray(value) for name, value in state.items()}
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}


def verdict(found, allowed):
    """Judge what `identify` found, given the states that may be there."""
    return "whole" if found in allowed else "wrong" if found == "wrong" else "lost"
