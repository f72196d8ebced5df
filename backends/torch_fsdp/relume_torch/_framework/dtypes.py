"""torch's dtypes as NumPy's. One that NumPy lacks travels as raw bits, with its name as variant."""

from typing import Any

import ml_dtypes
import numpy as np
import torch

from relume import Leaf, UnsupportedError


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _counterpart(dtype: torch.dtype) -> tuple[np.dtype[Any], str]:
    name = name_of(dtype)
    kind = getattr(np, name, None)
    # torch's integers of less than a byte have no defined bit pattern, unlike ml_dtypes'.
    if kind is None and "int" not in name:
        kind = getattr(ml_dtypes, name, None)
    return (np.dtype(kind), "") if kind else (np.dtype(f"u{dtype.itemsize}"), name)


BY_NAME = {name_of(dtype): dtype for dtype in vars(torch).values() if type(dtype) is torch.dtype}
AS_NUMPY = {
    dtype: _counterpart(dtype) for name, dtype in BY_NAME.items() if not name.startswith("q")
}
"""The NumPy dtype and the variant for each dtype that is not quantised."""
_FROM_NUMPY = {counterpart: dtype for dtype, counterpart in AS_NUMPY.items()}


def variant_of(leaf: Leaf) -> str:
    return leaf.variant if leaf.framework == "torch" else ""


def dtype_of(leaf: Leaf) -> torch.dtype:
    dtype = leaf.dtype if leaf.dtype.isnative else leaf.dtype.newbyteorder()
    if (found := _FROM_NUMPY.get((dtype, variant_of(leaf)))) is None:
        raise UnsupportedError(
            f"{leaf.path} is {variant_of(leaf) or dtype!a}, which torch lacks; read it with "
            "relume.load"
        )
    return found
