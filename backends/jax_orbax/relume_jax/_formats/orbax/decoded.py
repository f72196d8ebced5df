"""Decoded chunks that are kept for later reads: in memory, or in a temporary file."""

import errno
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from operator import sub
from threading import Lock, Thread, current_thread
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from relume.foreign import Span, SpanArray
from relume.plugin import Box

Slabs = Iterator[tuple[Box, NDArray[Any]]]
"""The parts of a box in C order, each with its values. Those last until the next is asked for."""
Piece = tuple[str, Box]
"""An array's name, and a box of whole chunks."""

_NO_PLACE_FOR_A_FILE = (
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EFBIG,
    errno.ENOENT,
    errno.EACCES,
    errno.EROFS,
)


def copy_slabs(slabs: Slabs, box: Box, out: NDArray[Any]) -> None:
    """Put slabs in their places in `out`, which stands for a box that holds them all."""
    for slab, values in slabs:
        out[slab.slices(box)] = values


class InMemory:
    """Owns the values of a box."""

    def __init__(self, slabs: Slabs, box: Box, dtype: np.dtype[Any]) -> None:
        self._box, self._values = box, np.empty(box.shape, dtype)
        self.bytes_in_memory = self._values.nbytes
        copy_slabs(slabs, box, self._values)

    def fill(self, part: Box, out: NDArray[Any]) -> None:
        out[...] = self._values[part.slices(self._box)]


class InFile:
    """Owns a temporary file with the values of a box. The file goes when this object does."""

    bytes_in_memory = 0

    def __init__(self, box: Box, values: SpanArray) -> None:
        self._box, self._values = box, values

    @classmethod
    def write(cls, slabs: Slabs, box: Box, dtype: np.dtype[Any]) -> "InFile | None":
        """Give None if there is no temporary folder, or this would take half of its free space."""
        try:
            if shutil.disk_usage(tempfile.gettempdir()).free < 2 * box.size * dtype.itemsize:
                return None
            with ExitStack() as on_failure:
                file = on_failure.enter_context(tempfile.TemporaryFile())
                for _, values in slabs:
                    file.write(values.ravel().view(np.uint8).data)
                file.flush()
                on_failure.pop_all()
        except OSError as error:
            if error.errno in _NO_PLACE_FOR_A_FILE:
                return None
            raise
        return cls(box, SpanArray(Span.of(file, "a temporary file"), box.shape, dtype))

    def fill(self, part: Box, out: NDArray[Any]) -> None:
        self._values.fill(Box(tuple(map(sub, part.offset, self._box.offset)), part.shape), out)


Decoded = InMemory | InFile


class UnfinishedChunks:
    """The chunks of which each thread's last read took a part. Any thread may use them."""

    def __init__(self) -> None:
        self._by_thread = WeakKeyDictionary[Thread, dict[Piece, Decoded]]()
        self._lock = Lock()

    def keep_only(self, pieces: Sequence[Piece]) -> dict[Piece, Decoded]:
        """Give this thread's new dict, with those of the pieces that are held. Free its others."""
        with self._lock:
            held = [dict(others) for others in self._by_thread.values()]
            own = {piece: each[piece] for each in held for piece in pieces if piece in each}
            self._by_thread[current_thread()] = own
        return own

    def clear(self) -> None:
        with self._lock:
            self._by_thread.clear()
