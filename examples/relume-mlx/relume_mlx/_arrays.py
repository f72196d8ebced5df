"""MLX's arrays. Training replaces them and never writes into them, and so does a restore."""

from functools import cached_property
from typing import Any

import ml_dtypes
import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from relume.plugin import Array, Box, Leaf


class MlxArray(Array):
    """An array that `finish` replaces, or with no `native` one that is yet to be made."""

    framework = "mlx"
    staging = "whole"

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], native: Any = None) -> None:
        super().__init__(shape, dtype, native)
        self.replaces = self._native = native

    def start_reading(self) -> None:
        # Only the thread that made a lazy array can evaluate it.
        if self._native.dtype == mx.bfloat16:  # The buffer protocol has no name for it.
            self._native = self._native.view(mx.uint16)
        mx.eval(self._native)

    def get(self, box: Box) -> NDArray[Any]:
        self.start_reading()  # A restore reads an array that grows, with no call before.
        return np.asarray(self._native).view(self.dtype)[box.slices()]

    @cached_property
    def _host(self) -> NDArray[Any]:
        return np.empty(self.shape, self.dtype)

    def buffer(self, box: Box) -> NDArray[Any]:
        return self._host[box.slices()]

    def finish(self) -> object:
        name = "bool_" if self.dtype == bool else self.dtype.name
        # Without its dtype, MLX would narrow float64.
        made = mx.array(self._host, dtype=getattr(mx, name))
        del self._host
        return made

    def like(self, leaf: Leaf) -> Array:
        return new_array(leaf)


def numpy_dtype(native: mx.array) -> np.dtype[Any]:
    name = str(native.dtype).removeprefix("mlx.core.")
    return np.dtype(getattr(ml_dtypes, name, name))


def new_array(leaf: Leaf) -> Array:
    return MlxArray(leaf.shape, leaf.dtype)
