"""Finds what a process keeps of work that is over. Use a new one, whose heap has no spare room."""

import ctypes
import gc
from collections.abc import Callable
from itertools import pairwise
from statistics import median

import psutil

from relume_conformance._harness.compare import require

SHAPE = (512, 1024)
"""The float32 array that each round is to handle."""
_BYTES = 2 << 20
_ROUNDS = 6
_SERIES = 4
_LEAKS = {"bytes of memory": _BYTES // 2, "open files": 1, "threads": 1}
"""The growth in each round that counts as a leak."""


def require_no_leak(
    work: Callable[[int], object], what: str, control: Callable[[int], object] | None = None
) -> None:
    """`control` does all of the work that is not the backend's, in case it is that which leaks."""
    gc.freeze()  # Each collection would otherwise go through the whole framework.
    # Pools and the allocator's arenas take a while to fill, and a leak never ends.
    for series in range(_SERIES):
        growth = _growth(work, series * _ROUNDS)
        if all(growth[name] < _LEAKS[name] for name in _LEAKS):
            return
    excused = _growth(control, 0) if control else dict.fromkeys(_LEAKS, 0.0)
    for name, amount in growth.items():
        require(
            amount - excused[name] < _LEAKS[name],
            f"{what} leaks: each round with {_BYTES:,} bytes keeps {amount:,.0f} more {name}",
        )


def _growth(work: Callable[[int], object], first: int) -> dict[str, float]:
    """Give the median growth from one round to the next."""
    process, readings = psutil.Process(), []
    for number in range(first, first + _ROUNDS):
        work(number)
        gc.collect()
        # glibc keeps freed blocks that it cannot reuse for aligned ones, which looks like a leak.
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        readings.append((process.memory_info().rss, process.num_fds(), process.num_threads()))
    return {
        name: median(after - before for before, after in pairwise(series))
        for name, series in zip(_LEAKS, zip(*readings, strict=True), strict=True)
    }
