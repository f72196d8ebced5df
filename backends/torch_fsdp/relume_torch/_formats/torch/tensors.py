"""Turns a record into objects that torch saves, and that its default, safe load accepts."""

import warnings
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from relume.plugin import Leaf, Record
from relume_torch._formats.torch.rules import DTYPES

_MAX_INT_BITS = 2000
_COLLECTIONS: dict[type, type] = {list: list, deque: list, set: set, tuple: tuple, frozenset: tuple}
"""What each kind of collection is saved as."""


def has_dtype(leaf: Leaf) -> bool:
    is_raw_bits = leaf.framework == "torch" and leaf.variant
    return leaf.dtype.isnative and leaf.dtype.name in DTYPES and not is_raw_bits


def tensors_of(record: Record) -> dict[Leaf, torch.Tensor]:
    """Give each stored leaf as a tensor. One of a dtype that torch lacks appears as its bytes."""
    tensors, addresses = {}, set()
    for leaf in record.stored:
        data = np.ascontiguousarray(leaf.read()).reshape(-1).view(np.uint8)
        # torch refuses to save two dtypes at one address.
        data = data.copy() if data.ctypes.data in addresses else data
        addresses.add(data.ctypes.data)
        dtype = getattr(torch, leaf.dtype.name) if has_dtype(leaf) else torch.uint8
        shape = leaf.shape if has_dtype(leaf) else (*leaf.shape, leaf.dtype.itemsize)
        # It warns of read-only memory, which saving does not write to.
        with warnings.catch_warnings(action="ignore"):
            flat = torch.from_numpy(data).view(dtype) if data.size else torch.empty(0, dtype=dtype)
        tensors[leaf] = flat.reshape(shape)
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
        # DCP gathers the error of each rank in `failures`.
        failures = getattr(error, "failures", {}).values()
        causes = deque([error, *(cause for cause, _ in failures)])
        while causes:
            cause = causes.popleft()
            if isinstance(cause, OSError | KeyboardInterrupt | MemoryError):
                raise cause from None
            if cause.__context__ is not None:
                causes.append(cause.__context__)
        raise
