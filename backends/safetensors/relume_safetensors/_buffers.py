"""Memory for one window, aligned for direct I/O."""

import mmap
from contextlib import suppress

import numpy as np

from relume_safetensors._layout import WINDOW

_HUGE_PAGE = 2 << 20


def window_buffer() -> memoryview:
    """Ask for huge pages, which a disk takes as 2 stretches of memory instead of 1,024."""
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return memoryview(mmap.mmap(-1, WINDOW))
    memory = mmap.mmap(-1, WINDOW + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    start = -np.frombuffer(memory, np.uint8).ctypes.data % _HUGE_PAGE
    return memoryview(memory)[start : start + WINDOW]
