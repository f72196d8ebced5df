"""Memory for windows, aligned for direct I/O."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from relume_safetensors._formats.relume.layout import WINDOW

_HUGE_PAGE = 2 << 20


class Buffers:
    """The window buffers that are not in use. It makes one whenever it has none to lend."""

    def __init__(self) -> None:
        self._spare: list[memoryview] = []

    @contextmanager
    def borrowed(self) -> Iterator[memoryview]:
        try:
            buffer = self._spare.pop()
        except IndexError:
            buffer = window_buffer()
        yield buffer
        self._spare.append(buffer)

    def clear(self) -> None:
        self._spare.clear()


def window_buffer(windows: int = 1) -> memoryview:
    """Ask for huge pages, which a disk takes as 2 stretches of memory instead of 1,024."""
    size = windows * WINDOW
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return memoryview(mmap.mmap(-1, size))
    memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    start = -np.frombuffer(memory, np.uint8).ctypes.data % _HUGE_PAGE
    return memoryview(memory)[start : start + size]
