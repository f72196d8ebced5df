"""Reads leaves, and makes leaves whose values are computed from others as they are asked for."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume import Leaf, UnsupportedError
from relume.plugin import Array, Box, capture, cast

ELEMENTS_AT_ONCE = 1 << 20
"""How many elements to widen together. It bounds the memory of work that is done in float64."""


def is_floating(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype.name.startswith(("float", "bfloat"))


def is_inexact(dtype: np.dtype[Any]) -> bool:
    return is_floating(dtype) or "complex" in dtype.name


def widened(values: NDArray[Any]) -> NDArray[Any]:
    """Give a flat copy in float64, or in complex128."""
    with np.errstate(all="ignore"):
        wide = values.astype(np.complex128 if "complex" in values.dtype.name else np.float64)
    return wide.reshape(-1)


def parts_of(leaf: Leaf) -> Iterator[Box]:
    return Box.whole(leaf.shape).split(ELEMENTS_AT_ONCE)


def floating_dtype(name: str) -> np.dtype[Any] | None:
    """Give the floating-point dtype of this name, or None if there is none."""
    import ml_dtypes  # Some of its releases take a second to import.

    short = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
    name = short.get(name, name)
    if not name.startswith(("float", "bfloat")) or name == "float":
        return None
    kind = getattr(ml_dtypes, name, None) or np.sctypeDict.get(name)
    return None if kind is None else np.dtype(kind)


def as_leaf(value: object, path: str) -> Leaf:
    """Describe an array of any framework."""
    leaf = value if isinstance(value, Leaf) else capture(value).record.tree
    if not isinstance(leaf, Leaf):
        raise UnsupportedError(f"{path} is a {type(value).__name__}, and should be an array")
    return leaf


def read(leaf: Leaf, box: Box | None = None) -> NDArray[Any]:
    """Give a leaf's values, or a box of them, however they are divided where they are held."""
    box = box or Box.whole(leaf.shape)
    if leaf.array is None or sum(held.size for held in leaf.array.boxes) < prod(leaf.shape):
        raise UnsupportedError(
            f"this process does not hold all of {leaf.path or 'an array'}; "
            "save a checkpoint, and work on that"
        )
    if len(leaf.array.boxes) == 1 and box.size:
        return leaf.array.get(box)
    values = np.empty(box.shape, leaf.dtype)
    for held in leaf.array.boxes:
        if shared := held.intersect(box):
            values[shared.slices(box)] = leaf.array.get(shared)
    return values


def fingerprint(leaf: Leaf) -> str | None:
    """Give what a checkpoint holds in place of this leaf when it omits it."""
    frozen = replace(leaf, trainable=False, role="parameter")
    return capture({"leaf": frozen}, omit=["leaf"]).record.leaves["leaf"].fingerprint


class Computed(Array):
    """An array that holds no values: only a function that computes any box of them, each time."""

    def __init__(
        self, like: Leaf, dtype: np.dtype[Any], compute: Callable[[Box], NDArray[Any]]
    ) -> None:
        super().__init__(like.shape, dtype)
        self._compute = compute

    def get(self, box: Box) -> NDArray[Any]:
        return self._compute(box)


def passed_through(
    leaf: Leaf, dtype: np.dtype[Any], change: Callable[[NDArray[Any]], NDArray[Any]]
) -> Leaf:
    """Give a leaf whose values go through an elementwise function. Tied ones stay tied."""
    array = Computed(leaf, dtype, lambda box: change(read(leaf, box)))
    if leaf.array and leaf.array.storage is not None:
        array.storage = (leaf.array.storage, dtype)
    return replace(leaf, dtype=dtype, array=array)


def cast_leaf(leaf: Leaf, dtype: np.dtype[Any]) -> Leaf:
    """Give a leaf in another dtype. A value that does not fit is refused when it is read."""
    if leaf.dtype == dtype:
        return leaf
    return passed_through(leaf, dtype, lambda values: cast(values, dtype, leaf.path))
