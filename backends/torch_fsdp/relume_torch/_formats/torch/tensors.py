"""Turns a record into objects that torch saves, and that its default, safe load accepts."""

import warnings
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from relume.plugin import Leaf, Record
from relume_torch._formats.torch.rules import DTYPES

_MAX_INT_BITS = 2000
_COLLECTIONS: dict[type, type] = {list: list, deque: list, set: set, tuple: tuple, frozenset: tuple}
"""What each kind of collection is saved as."""


def has_dtype(leaf: Leaf) -> bool:
    is_raw_bits = leaf.framework == "torch" and leaf.variant
    return leaf.dtype.isnative and leaf.dtype.name in DTYPES and not is_raw_bits


def as_tensor(leaf: Leaf, values: NDArray[Any]) -> torch.Tensor:
    """View a part of a leaf as a tensor. One of a dtype that torch lacks appears as its bytes."""
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    dtype = getattr(torch, leaf.dtype.name) if has_dtype(leaf) else torch.uint8
    shape = values.shape if has_dtype(leaf) else (*values.shape, leaf.dtype.itemsize)
    # It warns of read-only memory, which saving does not write to.
    with warnings.catch_warnings(action="ignore"):
        flat = torch.from_numpy(data).view(dtype) if data.size else torch.empty(0, dtype=dtype)
    return flat.reshape(shape)


def tensors_of(record: Record) -> dict[Leaf, torch.Tensor]:
    tensors, addresses = {}, set()
    for leaf in record.stored:
        tensor = as_tensor(leaf, leaf.read())
        # torch refuses to save two dtypes at one address.
        tensors[leaf] = tensor.clone() if tensor.data_ptr() in addresses else tensor
        addresses.add(tensor.data_ptr())
    return tensors


def loadable(value: Any) -> Any:
    """Give the nearest value that `weights_only` allows. The manifest keeps the exact one."""
    kind = type(value)
    if isinstance(value, dict):
        items = {loadable(key): loadable(child) for key, child in value.items()}
        return OrderedDict(items) if kind is OrderedDict else items
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](map(loadable, value))
    if isinstance(value, np.generic) and type(value.item()) is not kind:
        return loadable(value.item())
    if kind is np.ndarray:
        return loadable(value.tolist())
    if kind is int and value.bit_length() > _MAX_INT_BITS:
        return hex(value)
    if kind in (bytes, bytearray):
        # Empty bytes are pickled as a call that the safe load refuses.
        return value or ""
    is_known = value is None or kind in (bool, int, float, complex, str, torch.Tensor)
    return value if is_known else str(value)


@contextmanager
def storage_errors() -> Iterator[None]:
    """Bring out the `OSError` that torch buries under its own when a write fails."""
    try:
        yield
    except BaseException as error:
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, OSError | KeyboardInterrupt | MemoryError):
                raise cause from None
            cause = cause.__context__
        raise
