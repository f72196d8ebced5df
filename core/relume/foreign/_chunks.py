"""An array that the ranks of a job stored in parts."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume.foreign._span import SpanArray, check_axes
from relume.plugin import Array, Box, tiles


class ChunkedArray(Array):
    """A stored array that is made of boxes, such as the shards that the ranks of a job wrote.

    `open_chunk` gives the values of one of the `chunks`. It is called each time that a read
    touches that chunk, and not before. Making the array raises `ValueError`, which `parsing`
    reports as damage, unless the chunks tile the shape.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        chunks: Sequence[Box],
        open_chunk: Callable[[Box], SpanArray],
    ) -> None:
        check_axes(shape, "the checkpoint")
        # NumPy's limit on the size holds for empty arrays too.
        if min(shape, default=0) < 0 or prod(filter(None, shape)) >= 2**56:
            raise ValueError("an array has an impossible shape")
        boxes = np.array(chunks, np.int64).reshape(len(chunks), 2, len(shape))
        if 0 not in shape and not tiles(shape, boxes[:, 0], boxes[:, 1]):
            raise ValueError(f"the chunks of an array {list(shape)} overlap or leave a hole")
        super().__init__(shape, dtype)
        self._chunks, self._open_chunk = chunks, open_chunk

    def get(self, box: Box) -> NDArray[Any]:
        """Read a box into a new array."""
        out = np.empty(box.shape, self.dtype)
        self.fill(box, out)
        return out

    def fill(self, box: Box, out: NDArray[Any]) -> None:
        """Read a box straight into `out`, which may have any strides."""
        for chunk in self._chunks:
            if (shared := chunk.intersect(box)) is not None:
                inside = tuple(a - b for a, b in zip(shared.offset, chunk.offset, strict=True))
                self._open_chunk(chunk).fill(Box(inside, shared.shape), out[shared.slices(box)])
