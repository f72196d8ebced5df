"""The host copy that a background save writes from. Training waits for nothing else."""

import os
from collections.abc import Iterator
from contextlib import suppress
from threading import Thread
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume.plugin import Array, Box, Snapshot

_ALIGNMENT = 64
_SHARED_FROM = 256 << 10
"""Below this size a copy mostly holds the interpreter's lock, so more threads only slow it."""
_CHUNK = 32 << 20
_MAX_THREADS = 8

_Copy = tuple[Array, Box, NDArray[Any]]


class _HostArray(Array):
    def __init__(self, live: Array) -> None:
        self.shape, self.dtype = live.shape, live.dtype
        self.boxes, self.distributed = live.boxes, live.distributed
        self.copies: dict[Box, NDArray[Any]] = {}

    def get(self, box: Box) -> NDArray[Any]:
        if (whole := self.copies.get(box)) is not None:
            return whole
        held = next(held for held in self.copies if held.intersect(box) == box)
        return np.asarray(self.copies[held][box.slices(held)])


class Staging:
    """One block of memory that save after save reuses. Fill it only when no save is in flight."""

    def __init__(self) -> None:
        self.release()

    def release(self) -> None:
        self._memory: NDArray[np.uint8] = np.empty(0, np.uint8)

    def fill(self, snapshot: Snapshot) -> None:
        """Cut a snapshot loose from the live arrays."""
        placed, size = [], 0
        for leaf in snapshot.record.leaves.values():
            if (live := leaf.array) is None:
                continue
            leaf.array = host = _HostArray(live)
            if leaf.tied_to is None and leaf.fingerprint is None:
                for box in live.boxes:
                    placed.append((live, host, box, size))
                    nbytes = box.size * live.dtype.itemsize
                    size += nbytes + -nbytes % _ALIGNMENT
        self._reserve(size)
        small: list[_Copy] = []
        large: list[_Copy] = []
        for live, host, box, offset in placed:
            host.copies[box] = out = np.ndarray(box.shape, live.dtype, self._memory, offset)
            if out.nbytes >= _SHARED_FROM:
                parts = box.split(_CHUNK // out.itemsize)
                large += [(live, part, out[part.slices(box)]) for part in parts]
            elif out.size:
                small.append((live, box, out))
        # The largest go first, so that the threads finish together.
        _copy(small, sorted(large, key=lambda copy: -copy[2].nbytes))

    def _reserve(self, size: int) -> None:
        if not size <= len(self._memory) <= size + size // 4 + _ALIGNMENT:
            self.release()
            # Pages that are never touched cost nothing, and let a state grow a little.
            memory = np.empty(size + size // 16 + _ALIGNMENT, np.uint8)
            self._memory = memory[-memory.ctypes.data % _ALIGNMENT :]


def _copy(small: list[_Copy], large: list[_Copy]) -> None:
    shared = iter(large)
    errors: list[BaseException] = []

    def drain(copies: Iterator[_Copy]) -> None:
        try:
            for live, box, out in copies:
                if errors:
                    return
                out[...] = live.get(box)
        except BaseException as error:
            errors.append(error)

    threads = []
    try:
        # Python starts no thread while it exits.
        with suppress(RuntimeError):
            for _ in range(min(_cores(), _MAX_THREADS, len(large)) - 1):
                (thread := Thread(target=drain, args=[shared], name="relume-copy")).start()
                threads.append(thread)
        drain(iter(small))
        drain(shared)
    finally:
        for thread in threads:
            thread.join()
    if errors:
        raise errors[0]


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
