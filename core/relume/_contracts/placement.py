"""Per-leaf device placement.

The rule: the target says where each leaf goes, and the checkpoint never does. A leaf fills the
target's own array, on that array's devices and in its layout, and a rank reads only the boxes that
it holds. Where the target takes the saved structure, a leaf is made like the array that it
replaces. Where there is none, it is made on the default device of the framework that saved it,
or in NumPy if this process does not use that framework.

With `donate=True` an immutable array is freed as its replacement arrives, unless another part of
the target still uses that memory.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from relume._data.boxes import Box
from relume._data.leaf import Array, Leaf
from relume._data.packed import is_packed, unpack

STAGED_BYTES = 32 << 20
"""The host memory that one batch of values takes on its way, unless a box cannot be divided."""
COLUMN_MAJOR = {"column_major": True}
"""The notes of a NumPy array in Fortran's order."""


class NewArray(Array):
    """A NumPy array that the restore makes."""

    _made: NDArray[Any] | None = None
    _order: Literal["C", "F"] = "C"

    @staticmethod
    def of(leaf: Leaf) -> "NewArray":
        """Give one in the leaf's memory order, on which the rounding of products depends."""
        array = NewArray(leaf.shape, leaf.dtype)
        if leaf.notes == COLUMN_MAJOR:
            array._order = "F"
        return array

    def buffer(self, box: Box) -> NDArray[Any]:
        if self._made is None:
            self._made = np.empty(self.shape, self.dtype, self._order)
        return self._made if box.shape == self.shape else self._made[box.slices()]

    def finish(self) -> object:
        return unpack(self.variant, self.buffer(self.boxes[0]))

    def like(self, leaf: Leaf) -> Array:
        return NewArray.of(leaf)


def new_array(leaf: Leaf, replaced: Array | None, create: Callable[[Leaf], Array | None]) -> Array:
    """Give the array to make for a leaf. `create` asks its framework, and gives None if unused."""
    if is_packed(leaf.variant):
        array = NewArray(leaf.shape, leaf.dtype)
        array.variant = leaf.variant
        return array
    if replaced is not None:
        return replaced.like(leaf)
    return create(leaf) or NewArray.of(leaf)


def boxes_to_fill(array: Array, saved_dtype: np.dtype[Any]) -> list[tuple[Box, int]]:
    """Give each box to read for an array, and the host memory that it takes on its way."""
    boxes, is_cast = array.boxes, saved_dtype != array.dtype
    if array.staging == "none" and not is_cast:
        if len(boxes) == 1 and 0 not in boxes[0].shape:
            return [(boxes[0], 0)]
        return [(box, 0) for box in boxes if 0 not in box.shape]
    width = array.dtype.itemsize + (saved_dtype.itemsize if is_cast else 0)
    if is_cast or array.staging == "chunks":
        boxes = [part for box in boxes for part in box.split(STAGED_BYTES // width)]
    return [(box, box.size * width) for box in boxes if 0 not in box.shape]


class Donation:
    """The memory that a restore with `donate=True` must not free. It grows as arrays finish."""

    def __init__(self) -> None:
        self._in_use: set[Hashable] = set()

    def spare(self, arrays: Iterable[Array]) -> None:
        for array in arrays:
            self._in_use.update(array.memory())

    def finish(self, array: Array) -> object:
        """Finish an array, having freed the one that it replaces if nothing else uses that."""
        if array.replaces is not None and self._in_use.isdisjoint(array.memory()):
            array.release()
        value = array.finish()
        # A Build may put this very array in another place of the target.
        self._in_use.update((id(value), *array.memory()))
        return value
