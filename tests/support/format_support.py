"""States and checks that the tests of every other tool's format share."""

import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import relume
from exact_trees import assert_exact, flip_bit

RESHAPINGS = [
    (lambda lib, leaves: lib.stack([leaf.T for leaf in leaves]), np.float32),
    (lambda lib, leaves: lib.stack(leaves, axis=1), np.float16),
    (lambda lib, leaves: lib.concatenate(leaves)[:, ::2], np.float64),
    (lambda lib, leaves: leaves[0].T.reshape(-1), np.float16),
]
"""Steps for NumPy or `Source` to take on three square leaves, and the dtype of the target."""


def awkward_state():
    """Give a state with the keys, values and layouts that other tools lose."""
    tied = np.arange(6, dtype=np.float32).reshape(2, 3)
    return {
        "a.b": np.array([1, 2], np.int8),
        "a": {"b": np.array([3, 4], np.int8), "b~": np.array([5], np.int8)},
        "a/b": np.array(True),
        "keys": {0: np.float64([1]), "0": np.float64([2]), (1, None): np.uint16([3])},
        "embed": tied,
        "head": tied,
        "transposed": tied.T,
        "empty": np.zeros((0, 3), np.float16),
        "half": np.array([1.5, -0.0, np.nan], ml_dtypes.bfloat16),
        "layers": [(np.int64([7]), "relu"), {}, [], deque([np.uint8([1])], 4)],
        "ordered": OrderedDict(z=1, y=np.complex64([1j])),
        "counts": Counter({3: 1}),
        "lists": defaultdict(list, x=[1]),
        "values": [
            2**100,
            2**3000,
            -0.0,
            float("inf"),
            None,
            b"",
            b"\xff",
            "é\ud800",
            1j,
            range(3),
        ],
        "more": (np.float32(0.1), Path("a/b"), {1, 2}, frozenset("x"), bytearray(b"y")),
        "text": np.array(["ab", "c"]),
    }


def run_without(modules, code, *arguments):
    """Run code in a process where importing these modules fails, and give what it prints."""
    script = f"import sys\nsys.modules.update(dict.fromkeys({modules!r}))\n{code}"
    result = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def each_flip(file, step=1):
    """Flip a bit in each byte of a file in turn, and put it back."""
    for position in range(0, file.stat().st_size, step):
        flip_bit(file, position, position % 8)
        yield position
        flip_bit(file, position, position % 8)


def assert_exact_or_refused(path, expected):
    try:
        found = relume.load(path)
    except relume.Error:
        return
    assert_exact(found, expected)


def assert_damage_found(path):
    with pytest.raises((relume.CorruptError, relume.VersionError)):
        relume.open(path).verify()


class Trap:
    """Creates a file when it is really unpickled."""

    def __init__(self, file):
        self.file = str(file)

    def __reduce__(self):
        return exec, (f"open({self.file!r}, 'w').close()",)
