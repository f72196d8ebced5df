"""Reads an array a few chunks at a time, since a chunk is decoded only from its start."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import add, mul
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume.plugin import Array, Box
from relume_jax._formats.orbax.decoded import (
    Decoded,
    InFile,
    InMemory,
    Slabs,
    UnfinishedChunks,
    copy_slabs,
)


class StoredArray(Array):
    """An array that TensorStore has opened. `decode` gives the values in a box of whole chunks.

    A chunk of which a read takes only a part is kept for the next reads. What would take those
    over `room` bytes of memory is kept in a temporary file.
    """

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        *,
        chunk: Sequence[int],
        chunks_at_once: int,
        decode: Callable[[Box], Slabs],
        room: int,
        unfinished: UnfinishedChunks,
    ) -> None:
        super().__init__(shape, dtype)
        self._name, self._chunk, self._chunks_at_once = name, chunk, chunks_at_once
        self._decode, self._room = decode, room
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
                shared = piece.intersect(box)
                assert shared is not None
                if key not in held:
                    if shared == piece:
                        copy_slabs(self._decode(piece), box, out)
                        continue
                    held[key] = self._decode_to_keep(piece, held.values())
                held[key].fill(shared, out[shared.slices(box)])
                # A chunk may be gigabytes, so it is kept for its other parts until its end is read.
                if _end(shared) == _end(piece):
                    del held[key]

    def forget_chunks(self) -> None:
        """Free what is kept of any array in the folder."""
        self._unfinished.clear()

    def _decode_to_keep(self, piece: Box, held: Iterable[Decoded]) -> Decoded:
        nbytes = piece.size * self.dtype.itemsize + sum(other.bytes_in_memory for other in held)
        if nbytes > self._room and (file := InFile.write(self._decode(piece), piece, self.dtype)):
            return file
        return InMemory(self._decode(piece), piece, self.dtype)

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
