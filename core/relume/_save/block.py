"""The host memory that a run stages its saves in."""

import ctypes
import mmap
import os
import re
import sys
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from relume._data.copies import Pinning
from relume._data.leaf import Array

_HUGE_PAGE = 2 << 20
_MADV_WIPEONFORK = 18
"""A child gets zeros, so no page is shared with it. With `MADV_DONTFORK` it would get a hole, which
it might map again and then unmap as ours."""
_TOUCHED_AT_ONCE = 8 << 20
_AVAILABLE = re.compile(r"MemAvailable: *(\d+) kB")
_ANONYMOUS = re.compile(r"^anon (\d+)", re.MULTILINE)
_CONTAINER = Path("/sys/fs/cgroup")
_TRACED_AS = ctypes.c_uint(int.from_bytes(b"rlme"))


class Block:
    """A range of addresses, of which `memory` is the start. The rest costs nothing until used."""

    def __init__(self, size: int, *, room: int) -> None:
        self._process = os.getpid()
        self._mapping = _map(room + _HUGE_PAGE, huge=size >= _HUGE_PAGE)
        everything = np.frombuffer(self._mapping, np.uint8)
        self._start = -everything.ctypes.data % _HUGE_PAGE
        self._room = everything[self._start :][:room]
        self._stop = threading.Event()
        self._toucher: threading.Thread | None = None
        self._use(size)
        address = ctypes.c_void_p(self._room.ctypes.data)
        weakref.finalize(self, ctypes.pythonapi.PyTraceMalloc_Untrack, _TRACED_AS, address)

    def _use(self, size: int) -> None:
        # The slack lets a state grow a little, without a device registering the memory again.
        self.memory: NDArray[np.uint8] = self._room[: size + size // 32]
        self._pinning = Pinning(self.memory)
        address, used = ctypes.c_void_p(self._room.ctypes.data), ctypes.c_size_t(len(self.memory))
        ctypes.pythonapi.PyTraceMalloc_Track(_TRACED_AS, address, used)

    @property
    def is_ours(self) -> bool:
        """False in a fork, which has neither the content nor the devices."""
        return self._process == os.getpid()

    def fit(self, size: int) -> bool:
        """Have `memory` hold so many bytes and not many more, or say that it cannot."""
        if not self.is_ours:
            return False
        self._stop_touching()
        if size <= len(self.memory) <= size + size // 4:
            return True
        if size > len(self._room) or (size < len(self.memory) and sys.platform != "linux"):
            return False
        self._pinning.release()
        self._use(size)
        if sys.platform == "linux":
            unused = self._start + len(self.memory) + -len(self.memory) % mmap.PAGESIZE
            if unused < len(self._mapping):
                self._mapping.madvise(mmap.MADV_DONTNEED, unused)
        return True

    def pin_for(self, arrays: Iterable[Array]) -> None:
        self._pinning.cover(arrays)

    def touch_meanwhile(self) -> None:
        """Have a thread bring the pages in, which takes many times as long as filling them."""
        if len(self.memory) >= _TOUCHED_AT_ONCE:
            self._stop = threading.Event()
            arguments = self.memory, self._stop
            thread = threading.Thread(None, _touch, "relume-block", arguments, daemon=True)
            with suppress(RuntimeError):
                thread.start()
                self._toucher = thread

    def _stop_touching(self) -> None:
        self._stop.set()
        if self._toucher:
            self._toucher.join()
            self._toucher = None

    def close(self) -> None:
        """The memory goes with the last view of it."""
        if self.is_ours:
            self._stop_touching()
            self._pinning.release()
        else:
            self._pinning.release.detach()


def can_spare(size: int) -> bool:
    """Say whether so much memory may be taken before a save has shown that it is needed."""
    limits = []
    with suppress(OSError, IndexError):
        limits.append(1024 * int(_AVAILABLE.findall(Path("/proc/meminfo").read_text())[0]))
    with suppress(OSError, IndexError, ValueError):
        used = int(_ANONYMOUS.findall((_CONTAINER / "memory.stat").read_text())[0])
        limits.append(int((_CONTAINER / "memory.max").read_text()) - used)
    return size <= 0 or all(size <= limit // 2 for limit in limits)


def _map(size: int, *, huge: bool) -> mmap.mmap:
    if sys.platform != "linux":
        return mmap.mmap(-1, size)
    try:
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(
            f"no room for a host copy of {size:,} bytes; use Run(background=False), which has none"
        ) from error
    for advice in (_MADV_WIPEONFORK, mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE):
        with suppress(OSError):
            mapping.madvise(advice)
    return mapping


def _touch(memory: NDArray[np.uint8], stop: threading.Event) -> None:
    for start in range(0, len(memory), _TOUCHED_AT_ONCE):
        if stop.is_set():
            return
        memory[start : start + _TOUCHED_AT_ONCE : mmap.PAGESIZE].fill(0)
