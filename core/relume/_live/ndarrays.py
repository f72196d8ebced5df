"""NumPy arrays as leaves."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume._contracts.placement import NewArray
from relume._data.boxes import Box


class NumpyArray(NewArray):
    """An existing array. It is filled in place unless it is read-only or overlaps itself."""

    def __init__(self, value: NDArray[Any]) -> None:
        super().__init__(value.shape, value.dtype, value)
        self._values = np.asarray(value)
        if not value.flags.writeable or (0 in value.strides and _overlaps_itself(value)):
            self.replaces = value
            return
        self._made = self._values
        if value.size:
            self.storage = (value.ctypes.data, value.shape, value.strides, value.dtype)

    def get(self, box: Box) -> NDArray[Any]:
        return self._values if box.shape == self.shape else self._values[box.slices()]

    def finish(self) -> object:
        return self.value if self.replaces is None else super().finish()


def _overlaps_itself(value: NDArray[Any]) -> bool:
    axes = zip(value.shape, value.strides, strict=True)
    return value.size > 0 and any(size > 1 and not stride for size, stride in axes)
