"""A part of a sound file that cannot be read, which must not spoil the other parts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume._data.boxes import Box, Shape
from relume._data.errors import UnsupportedError
from relume._data.leaf import Array, Leaf


class Unreadable(Array):
    """An array that a file lists, and whose values cannot be had from it. Its neighbours' can.

    A restore that needs it raises `UnsupportedError` before the target changes. `reason` ends a
    sentence that begins with the array's path, and gives the remedy.
    """

    def __init__(self, shape: Shape, dtype: np.dtype[Any], reason: str) -> None:
        if not all(type(side) is int and side >= 0 for side in shape):
            raise ValueError("an array has an impossible shape")
        super().__init__(tuple(shape), dtype)
        self._reason = reason

    def get(self, box: Box) -> NDArray[Any]:
        """Raise `UnsupportedError`, with the reason."""
        raise UnsupportedError(f"an array {self.dtype}{list(self.shape)} {self._reason}")


def require_readable(leaf: Leaf) -> None:
    if isinstance(leaf.array, Unreadable):
        raise UnsupportedError(f"{leaf.path or 'the root'} {leaf.array._reason}")
