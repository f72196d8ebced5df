"""Reading a stored array in slabs, each of which is a small part of it."""

from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from relume._data.boxes import Box
from relume._data.leaf import Array

_FEWEST_BYTES, _MOST_BYTES = 64 << 10, 16 << 20


def slab_bytes(nbytes: int) -> int:
    """Give how much of an array to hold at once."""
    return min(max(nbytes // 8, _FEWEST_BYTES), _MOST_BYTES)


def copy_box(array: Array, box: Box, out: NDArray[Any]) -> None:
    """An array that has a `fill` needs no copy of its own."""
    if fill := getattr(array, "fill", None):
        fill(box, out)
    else:
        out[...] = array.get(box)


def read_through(array: Array, box: Box, out: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Give all of an array's values in order, and fill `out` with one box of them on the way."""
    whole, width = Box.whole(array.shape), array.dtype.itemsize
    if box == whole and out.flags.c_contiguous:
        copy_box(array, box, out)
        yield out
        return
    for slab in whole.split(slab_bytes(whole.size * width) // width):
        values = array.get(slab)
        if shared := slab.intersect(box):
            out[shared.slices(box)] = values[shared.slices(slab)]
        yield values
