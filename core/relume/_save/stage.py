"""The host copy that a background save writes from. Training waits for nothing else."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume._data.boxes import Box
from relume._data.leaf import Array
from relume._save.snapshot import Snapshot
from relume._storage.threads import run_in_threads, usable_cores

_ALIGNMENT = 64
_SHARED_FROM = 256 << 10
"""Below this size a copy mostly holds the interpreter's lock, so more threads only slow it."""
_CHUNK = 32 << 20
_MAX_THREADS = 8

_Copy = tuple[Array, Box, NDArray[Any]]


class _HostArray(Array):
    """Stands in for a live array, with a copy in the staged block of each box that it held."""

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
        # The small ones are one task. The largest go next, so that the threads finish together.
        large.sort(key=lambda copy: -copy[2].nbytes)
        tasks = [small, *([copy] for copy in large)]
        run_in_threads(_copy, tasks, min(usable_cores(), _MAX_THREADS, len(large)))

    def _reserve(self, size: int) -> None:
        """Keep the block if it is large enough and not much too large, or else take a new one."""
        if not size <= len(self._memory) <= size + size // 4 + _ALIGNMENT:
            self.release()
            # Pages that are never touched cost nothing, and let a state grow a little.
            memory = np.empty(size + size // 16 + _ALIGNMENT, np.uint8)
            self._memory = memory[-memory.ctypes.data % _ALIGNMENT :]


def _copy(copies: list[_Copy]) -> None:
    for live, box, out in copies:
        out[...] = live.get(box)
