"""Digests of the tensors, generators and arrays that a checkpoint does not hold."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.weak import WeakIdKeyDictionary

from relume import UnsupportedError
from relume_torch._framework.draws import is_generator, state_of
from relume_torch._framework.dtypes import name_of
from relume_torch._framework.tensors import dense_array
from relume_torch._private.tensors import write_count

PLAIN: frozenset[type] = frozenset({type(None), bool, int, float, str})
_ELEMENTS_AT_ONCE = 1 << 22
MAX_ALWAYS_READ = 1 << 18
_HASHES: Any = WeakIdKeyDictionary()
"""For each large tensor, how it stood when it was last read, and its hash then."""


class Digest(NamedTuple):
    """What tells the tensors under one name from others."""

    dtypes: str
    shapes: str
    values: str


def items_of(value: object) -> Collection[object]:
    """Give a container's items, or else the value. Plain ones alone are of no interest."""
    items: Any = [value]
    if isinstance(value, list | tuple | deque | dict):
        items = value.values() if isinstance(value, dict) else value
    return () if PLAIN.issuperset(map(type, items)) else items


def are_numbers(value: object) -> bool:
    if isinstance(value, list | deque | set):
        return bool(value) and {int, float}.issuperset(map(type, value))
    return type(value) in (int, float)


def as_tensor(value: object) -> torch.Tensor | None:
    """Give a tensor that changes whenever a tensor, a generator, a count or a small array does."""
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, itertools.count):
        return bytes_as_tensor(repr(value).encode())
    if is_generator(value):
        return bytes_as_tensor(state_of(value))
    if isinstance(value, np.ndarray) and value.size <= MAX_ALWAYS_READ:
        return None if value.dtype.hasobject else bytes_as_tensor(value.tobytes())
    return None


def bytes_as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(xxhash.xxh3_64_digest(data)), dtype=torch.uint8)


def digest_of(tensors: list[torch.Tensor]) -> Digest | None:
    """Give None if they have no values that can be read."""
    if any(tensor.is_meta for tensor in tensors):
        return None
    try:
        values = xxhash.xxh3_64_hexdigest(b"".join(map(hash_of, tensors)))
    except UnsupportedError:
        return None
    dtypes = " ".join(sorted({name_of(tensor.dtype) for tensor in tensors}))
    shapes = repr([tuple(tensor.shape) for tensor in tensors])
    return Digest(dtypes, xxhash.xxh3_64_hexdigest(shapes.encode()), values)


def hash_of(tensor: torch.Tensor) -> bytes:
    """A large mask is not read again at each save, unless torch has seen a write to it."""
    array = dense_array(tensor)
    is_large = tensor.numel() > MAX_ALWAYS_READ and not tensor.is_inference()
    stamp = (array.storage, write_count(tensor)) if is_large else None
    if stamp and (known := _HASHES.get(tensor)) and known[0] == stamp:
        return bytes(known[1])
    hashed = xxhash.xxh3_64()
    for box in array.boxes[0].split(_ELEMENTS_AT_ONCE) if tensor.numel() else ():
        hashed.update(np.ascontiguousarray(array.get(box)).reshape(-1).view(np.uint8).data)
    if stamp:
        _HASHES[tensor] = stamp, hashed.digest()
    return hashed.digest()
