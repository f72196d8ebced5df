"""Tensors that a module holds and does not save: plain attributes, and buffers not persistent.

Most are constants that the constructor computes, and some are state. A save cannot tell which, so
it notes a digest of each. A restore names those that then differ in the target.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from relume import UnsupportedError
from relume.plugin import Scope
from relume_torch._framework.dtypes import name_of
from relume_torch._framework.tensors import dense_array
from relume_torch._framework.wrappers import unwrap
from relume_torch._private.fsdp1 import is_flattened
from relume_torch._private.modules import module_parts, own_attributes
from relume_torch._private.tensors import hides_its_values, write_count

_HOLDERS = (list, tuple, dict, deque, torch.Tensor, nn.Module)
_NAMES_SHOWN = 5
_ELEMENTS_AT_ONCE = 1 << 22
_MAX_ALWAYS_READ = 1 << 18
_HASHES: Any = WeakIdKeyDictionary()
"""For each large tensor, how it stood when it was last read, and its hash then."""


class _Held(NamedTuple):
    """What is under one name, as it was found."""

    tensors: list[torch.Tensor]
    is_buffer: bool


class _Digest(NamedTuple):
    """What tells the tensors under one name from others."""

    dtypes: str
    shapes: str
    values: str


class UnsavedTensors:
    """Owns the list of one model's modules, for one save or restore. It changes none of them."""

    def __init__(self) -> None:
        self._modules: dict[nn.Module, tuple[str, Container[str]]] = {}

    def add(self, module: nn.Module, prefix: str, flattened: Container[str]) -> None:
        """`flattened` names the attributes that are FSDP1's views of its parameters."""
        self._modules.setdefault(module, (prefix, flattened))

    def notes(self) -> dict[str, Any] | None:
        digests = {
            name: list(digest)
            for name, held in self._held()
            if held.tensors and (digest := _digest(held.tensors))
        }
        return {"unsaved": digests, "rank": _rank()} if digests else None

    def compare(self, scope: Scope) -> None:
        """Warn of those that differ from what they were. Only one rank's digests are saved."""
        notes = getattr(scope.saved, "notes", None) or {}
        saved = notes.get("unsaved")
        if not isinstance(saved, dict) or notes.get("rank") != _rank():
            return
        found = dict(self._held())
        prefixes = {prefix.removesuffix(".") for prefix, _ in self._modules.values()}
        lost = [
            name
            for name, digest in saved.items()
            if (name in found or name.rpartition(".")[0] in prefixes)
            and _is_lost(name, _Digest(*digest), found.get(name, _Held([], is_buffer=False)))
        ]
        if lost:
            more = f" and {len(lost) - _NAMES_SHOWN} more" if len(lost) > _NAMES_SHOWN else ""
            scope.warn(
                f"{lost[:_NAMES_SHOWN]!a}{more} had other values at the save, and are in no "
                "checkpoint, being plain attributes or buffers that are not persistent; if they "
                "are state, make them persistent buffers or return them from get_extra_state"
            )

    def _held(self) -> Iterator[tuple[str, _Held]]:
        for module, (prefix, flattened) in self._modules.items():
            parts = module_parts(module)
            for name, buffer in parts.buffers.items():
                if name in parts.non_persistent:
                    yield prefix + name, _Held(self._tensors_in(buffer), is_buffer=True)
            for name, value in own_attributes(module):
                may_hold = isinstance(value, _HOLDERS) and name not in flattened
                if may_hold and (tensors := self._tensors_in(value)):
                    yield prefix + name, _Held(tensors, is_buffer=False)
            for name, parameter in parts.parameters.items():
                if type(parameter) not in (nn.Parameter, type(None)) and _keeps_values(parameter):
                    for attribute, value in vars(parameter).items():
                        held = _Held(self._tensors_in(value), is_buffer=False)
                        yield f"{prefix}{name}.{attribute}", held

    def _tensors_in(self, value: object) -> list[torch.Tensor]:
        """Look into a container, which may hide modules too. Results of a forward pass are left."""
        if isinstance(value, dict):
            value = list(value.values())
        found: list[torch.Tensor] = []
        for item in value if isinstance(value, list | tuple | deque) else [value]:
            if isinstance(item, nn.Module) and unwrap(item) not in self._modules:
                found += [*item.parameters(), *item.buffers()]
            elif isinstance(item, torch.Tensor):
                found.append(item)
        return [
            tensor
            for tensor in found
            if type(tensor) in (torch.Tensor, nn.Parameter)
            and tensor.grad_fn is None
            and id(tensor) not in self._saved_tensors
        ]

    @cached_property
    def _saved_tensors(self) -> set[int]:
        """The IDs of the model's parameters and persistent buffers, which others may refer to."""
        return {
            id(tensor)
            for parts in map(module_parts, self._modules)
            for name, tensor in (*parts.parameters.items(), *parts.buffers.items())
            if name not in parts.non_persistent
        }


def _keeps_values(parameter: torch.Tensor) -> bool:
    """Say whether a subclass is saved as a plain tensor, and so without its attributes."""
    return not hides_its_values(parameter) and not is_flattened(parameter)


def _digest(tensors: list[torch.Tensor]) -> _Digest | None:
    """Give None if they have no values that can be read."""
    if any(tensor.is_meta for tensor in tensors):
        return None
    try:
        values = xxhash.xxh3_64_hexdigest(b"".join(map(_hash, tensors)))
    except UnsupportedError:
        return None
    dtypes = " ".join(sorted({name_of(tensor.dtype) for tensor in tensors}))
    shapes = repr([tuple(tensor.shape) for tensor in tensors])
    return _Digest(dtypes, xxhash.xxh3_64_hexdigest(shapes.encode()), values)


def _hash(tensor: torch.Tensor) -> bytes:
    """A large mask is not read again at each save, unless torch has seen a write to it."""
    array = dense_array(tensor)
    is_large = tensor.numel() > _MAX_ALWAYS_READ and not tensor.is_inference()
    stamp = (array.storage, write_count(tensor)) if is_large else None
    if stamp and (known := _HASHES.get(tensor)) and known[0] == stamp:
        return bytes(known[1])
    hashed = xxhash.xxh3_64()
    for box in array.boxes[0].split(_ELEMENTS_AT_ONCE) if tensor.numel() else ():
        hashed.update(np.ascontiguousarray(array.get(box)).reshape(-1).view(np.uint8).data)
    if stamp:
        _HASHES[tensor] = stamp, hashed.digest()
    return hashed.digest()


def _is_lost(name: str, saved: _Digest, held: _Held) -> bool:
    own = _digest(held.tensors)
    if own is None or own == saved:
        return False
    if own.shapes == saved.shapes:
        # In another dtype the model was cast, and the two cannot be compared.
        return own.dtypes == saved.dtypes
    # A table that was built for another length is no state, and neither is a cache yet to be built.
    is_table = held.is_buffer and any(tensor.numel() for tensor in held.tensors)
    return not is_table and "cache" not in name.rpartition(".")[2]


def _rank() -> int:
    distributed = torch.distributed
    return (
        distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0
    )
