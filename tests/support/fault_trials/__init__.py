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

    def save(self, path, state, overwrite=True, group=False):
        relume.save(path, state, overwrite=overwrite, group=group)

    def load(self, path, like):
        return relume.load(path)


class WithFiles(Relume):
    """Saves files that follow from the state, and takes a mix that verifies for a wrong state."""

    def save(self, path, state, overwrite=True, group=False):
        relume.save(path, state, files=files_of(state), overwrite=overwrite, group=group)

    def load(self, path, like):
        with relume.open(path) as checkpoint:
            state = checkpoint.read()
            if dict(checkpoint.files) != files_of(state):
                return None
            try:
                checkpoint.verify()
            except relume.CorruptError:
                return state
        return state if named_files(path) == files_of(state) else None


def files_of(state):
    """One file whose name all states share, and one that is this state's alone."""
    mark = state["w0"].tobytes()[:4]
    return {"config.json": mark, f"only/{mark.hex()}": b"alone"}


def named_files(path):
    """Give what a program that knows nothing of relume would find in a folder."""
    found = {file.relative_to(path).as_posix(): file for file in path.rglob("*") if file.is_file()}
    names = [name for name in found if not name.startswith(("relume-", "manifest.json"))]
    return {name: found[name].read_bytes() for name in names}


def verifies(path):
    try:
        with relume.open(path) as checkpoint:
            return checkpoint.verify()
    except relume.Error:
        return False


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
