"""NumPy arrays as leaves."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume._contracts.placement import COLUMN_MAJOR, NewArray
from relume._data import packed
from relume._data.boxes import Box


class NumpyArray(NewArray):
    """An existing array. It is filled in place unless it is read-only or overlaps itself."""

    def __init__(self, value: NDArray[Any]) -> None:
        super().__init__(value.shape, value.dtype, value)
        self._values = np.asarray(value)
        if value.flags.fnc:
            self.notes = COLUMN_MAJOR
        if not value.flags.writeable or _overlaps_itself(value):
            self.replaces = value
            return
        self._made = self._values
        if value.size:
            self.storage = (value.ctypes.data, value.shape, value.strides, value.dtype)

    def get(self, box: Box) -> NDArray[Any]:
        return self._values if box.shape == self.shape else self._values[box.slices()]

    def address(self) -> tuple[Hashable, int, Sequence[int]] | None:
        if self.storage is None:
            return None
        return "cpu", self._values.ctypes.data, self._values.strides

    def finish(self) -> object:
        return self.value if self.replaces is None else super().finish()


class PackedArray(NumpyArray):
    """The bytes of a value that is not numeric. Only an array of records is ever filled."""

    def __init__(self, value: Any) -> None:
        super().__init__(packed.as_bytes(value))
        self.value, self.variant = value, packed.variant_of(value)
        if self.replaces is not None:
            self.replaces = value
        elif self.storage is not None:
            self.storage = (self.storage, self.variant)
        # The gaps in a view such as `table[["a", "c"]]` are other fields, which must stay.
        self._goes_by_field = self.replaces is None and _has_gaps(getattr(value, "dtype", None))
        if self._goes_by_field:
            self._made = None

    def address(self) -> tuple[Hashable, int, Sequence[int]] | None:
        return None if self._goes_by_field else super().address()

    def finish(self) -> object:
        if self._goes_by_field:
            self.value[...] = NewArray.finish(self)
        return super().finish()


def _has_gaps(dtype: np.dtype[Any] | None) -> bool:
    if dtype is None or not dtype.names:
        return False
    return sum(dtype[name].itemsize for name in dtype.names) < dtype.itemsize


def _overlaps_itself(value: NDArray[Any]) -> bool:
    """Say whether two elements may share memory, as in a broadcast or a sliding window."""
    if value.flags.forc or not value.size:
        return False
    reach = value.itemsize
    for stride, size in sorted(zip(map(abs, value.strides), value.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False
