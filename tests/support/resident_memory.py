"""How a reshaping restore grows the resident set. tracemalloc cannot see what C++ code takes."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import relume
from clean_process import in_clean_process
from format_support import RESHAPINGS
from relume import Source

SIDE = 1536
SAVED = {name: np.random.default_rng(ord(name)).random((SIDE, SIDE), np.float32) for name in "abc"}


def growths_in_leaves(root):
    """Give the most that each checkpoint in a folder takes. Its leaves are named as in `SAVED`."""
    if not os.access("/proc/self/clear_refs", os.W_OK):
        pytest.skip("the peak is measured through /proc")
    with pytest.MonkeyPatch.context() as patch:
        # Otherwise glibc keeps what each thread has freed.
        patch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
        return in_clean_process(_measure, root)


def _measure(root):
    growths = {}
    for path in root.iterdir():
        saved = relume.load(path)  # The libraries load their code and start their threads.
        leaves = {name: saved[name] for name in SAVED}
        growths[path.name] = max(_growth(path, leaves, *case) for case in RESHAPINGS)
    return growths


def _growth(path, leaves, steps, dtype):
    expected = steps(np, [*leaves.values()]).astype(dtype)
    target = {"x": np.ones(expected.shape, dtype)}
    options = {"sources": {"x": steps(Source, [*map(Source, leaves)])}, "cast": True}
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again.
    before = _resident_bytes("VmRSS")
    relume.restore(path, target, **options)
    growth = _resident_bytes("VmHWM") - before
    assert np.array_equal(target["x"], expected)
    return growth / leaves["a"].nbytes


def _resident_bytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10
