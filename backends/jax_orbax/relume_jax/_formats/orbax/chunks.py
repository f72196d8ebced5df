"""Reads an array a few chunks at a time, since a chunk is decoded only whole."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from operator import add, mul
from threading import Lock, Thread, current_thread
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from relume.plugin import Array, Box

_Piece = tuple[str, Box]
"""An array's name, and a box of whole chunks."""


class UnfinishedChunks:
    """The chunks of which each thread's last read took a part. Any thread may use them."""

    def __init__(self) -> None:
        self._by_thread = WeakKeyDictionary[Thread, dict[_Piece, NDArray[Any]]]()
        self._lock = Lock()

    def keep_only(self, pieces: Sequence[_Piece]) -> dict[_Piece, NDArray[Any]]:
        """Give this thread's new dict, with those of the pieces that are held. Free its others."""
        with self._lock:
            held = [dict(others) for others in self._by_thread.values()]
            own = {piece: each[piece] for each in held for piece in pieces if piece in each}
            self._by_thread[current_thread()] = own
        return own


class StoredArray(Array):
    """An array that TensorStore has opened. `read` gives the values in a box of it.

    One call of `read` takes a chunk, or as many as fit in `at_once` bytes.
    """

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        *,
        chunk: Sequence[int],
        at_once: int,
        read: Callable[[Box], NDArray[Any]],
        unfinished: UnfinishedChunks,
    ) -> None:
        super().__init__(shape, dtype)
        self._name, self._chunk, self._read = name, chunk, read
        self._chunks_at_once = max(1, at_once // (prod(chunk) * dtype.itemsize))
        self._unfinished, self._lock = unfinished, Lock()

    def get(self, box: Box) -> NDArray[Any]:
        self.fill(box, out := np.empty(box.shape, self.dtype))
        return out

    def fill(self, box: Box, out: NDArray[Any]) -> None:
        """Read a box into `out`, which may have any strides."""
        if not box.size:
            return
        keys = [(self._name, piece) for piece in self._pieces(box)]
        with self._lock:
            held = self._unfinished.keep_only(keys)
            for key in keys:
                piece = key[1]
                if key not in held:
                    held[key] = self._read(piece)
                shared = piece.intersect(box)
                assert shared is not None
                out[shared.slices(box)] = held[key][shared.slices(piece)]
                # A chunk may be gigabytes, so it is kept for its other parts until its end is read.
                if _end(shared) == _end(piece):
                    del held[key]

    def _pieces(self, box: Box) -> Iterator[Box]:
        """Give boxes of whole chunks, which together are those that a box touches."""
        first = tuple(start // side for start, side in zip(box.offset, self._chunk, strict=True))
        axes = zip(first, _end(box), self._chunk, strict=True)
        counts = tuple((stop - 1) // side + 1 - index for index, stop, side in axes)
        for group in Box(first, counts).split(self._chunks_at_once):
            offset, shape = (tuple(map(mul, numbers, self._chunk)) for numbers in group)
            piece = Box(offset, shape).intersect(Box.whole(self.shape))
            assert piece is not None
            yield piece


def _end(box: Box) -> tuple[int, ...]:
    return tuple(map(add, box.offset, box.shape))
