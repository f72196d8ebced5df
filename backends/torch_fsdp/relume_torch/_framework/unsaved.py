"""What a module holds and does not save: plain attributes, and buffers that are not persistent.

Most are constants that the constructor computes, and some are state. A save cannot tell which, so
it notes a digest of each. A restore names those that then differ in the target.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.weak import WeakIdKeyDictionary

from relume import UnsupportedError
from relume.plugin import Scope
from relume_torch._framework.assignments import carried_over, left_by_forward
from relume_torch._framework.attributes import attributes_of
from relume_torch._framework.classes import package_of
from relume_torch._framework.cuda import on_host
from relume_torch._framework.draws import is_generator, state_of
from relume_torch._framework.dtypes import name_of
from relume_torch._framework.own_state import has_own_state
from relume_torch._framework.tensors import dense_array
from relume_torch._framework.wrappers import unwrap
from relume_torch._private.fsdp1 import is_flattened
from relume_torch._private.modules import (
    customises_saving,
    holds_only,
    module_parts,
    own_attributes,
)
from relume_torch._private.tensors import hides_its_values, write_count

_NUMBERS: frozenset[type] = frozenset({int, float})
"""Flags are left out: most only note that something has been set up on first use."""
_PLAIN = _NUMBERS | {type(None), bool, str}
_USUAL = _PLAIN | {nn.Parameter}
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


class UnsavedState:
    """Owns the list of one model's modules, for one save or restore. It changes none of them.

    `flattened` names each module's attributes that are FSDP1's views of its parameters.
    """

    def __init__(self, flattened: Mapping[nn.Module, Collection[str]]) -> None:
        self._flattened = flattened
        self.prefixes: dict[nn.Module, str] = {}
        """The first prefix of each module. The model's walk fills this."""

    def notes(self, scope: Scope) -> dict[str, Any]:
        for module, prefix in self._unusual:
            for name, value in own_attributes(module):
                for part in _items(value):
                    if _needs_an_item(part, module):
                        scope.expect(
                            part,
                            f"the {type(part).__name__} in its {prefix + name!a} is not saved with "
                            "a module; put it in the state too",
                        )
        digests = {
            name: list(digest)
            for name, held in _small_ones_on_host(dict(self._held())).items()
            if held.tensors and (digest := _digest(held.tensors))
        }
        return {"unsaved": digests, "rank": _rank()} if digests else {}

    def compare(self, scope: Scope) -> None:
        """Warn of those that differ from what they were. Only one rank's digests are saved."""
        notes = getattr(scope.saved, "notes", None) or {}
        saved = notes.get("unsaved")
        if not isinstance(saved, dict) or notes.get("rank") != _rank():
            return
        found = _small_ones_on_host(dict(self._held()))
        prefixes = {prefix.removesuffix(".") for prefix in self.prefixes.values()}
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

    @cached_property
    def _unusual(self) -> list[tuple[nn.Module, str]]:
        """Most modules have only parameters and plain settings, and need no closer look."""
        unusual = []
        for module, prefix in self.prefixes.items():
            kind: type = type(module)
            if not holds_only(module, _USUAL) or carried_over(kind):
                unusual.append((module, prefix))
        return unusual

    def _held(self) -> Iterator[tuple[str, _Held]]:
        for module, prefix in self._unusual:
            parts = module_parts(module)
            for name, buffer in parts.buffers.items():
                if name in parts.non_persistent:
                    yield prefix + name, _Held(self._tensors_in(buffer), is_buffer=True)
            flattened = self._flattened.get(module, ())
            attributes = [pair for pair in own_attributes(module) if pair[0] not in flattened]
            yield from self._among(attributes, type(module), prefix)
            for name, value in attributes:
                if _is_helper(value, module) and not _is_cache(name):
                    own = attributes_of(value).items()
                    yield from self._among(own, type(value), f"{prefix}{name}.")
            for name, parameter in parts.parameters.items():
                if type(parameter) not in (nn.Parameter, type(None)) and _keeps_values(parameter):
                    for attribute, value in vars(parameter).items():
                        is_scale = type(value) is float
                        found = [_numbers_as_tensor(value)] if is_scale else self._tensors_in(value)
                        yield f"{prefix}{name}.{attribute}", _Held(found, is_buffer=False)

    def _among(
        self, attributes: Iterable[tuple[str, object]], kind: type, prefix: str
    ) -> Iterator[tuple[str, _Held]]:
        counters, no_state = carried_over(kind), left_by_forward(kind)
        for name, value in attributes:
            if name in counters and _are_numbers(value) and not _is_cache(name):
                yield prefix + name, _Held([_numbers_as_tensor(value)], is_buffer=False)
            elif name not in no_state and (tensors := self._tensors_in(value)):
                yield prefix + name, _Held(tensors, is_buffer=False)

    def _tensors_in(self, value: object) -> list[torch.Tensor]:
        """Look into a container, which may hide modules too. Results of a forward pass are left."""
        found: list[torch.Tensor] = []
        for item in _items(value):
            if isinstance(item, nn.Module) and unwrap(item) not in self.prefixes:
                found += [*item.parameters(), *item.buffers()]
            elif (tensor := _as_tensor(item)) is not None:
                found.append(tensor)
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
            for parts in map(module_parts, self.prefixes)
            for name, tensor in (*parts.parameters.items(), *parts.buffers.items())
            if name not in parts.non_persistent
        }


def _small_ones_on_host(found: dict[str, _Held]) -> dict[str, _Held]:
    """Fetch them together, since each would otherwise have a wait of its own."""
    small = [
        tensor
        for held in found.values()
        for tensor in held.tensors
        if tensor.is_cuda and tensor.layout is torch.strided and not tensor.is_nested
        if tensor.numel() <= _MAX_ALWAYS_READ and not tensor.is_quantized
    ]
    copies = dict(zip(map(id, small), on_host(small), strict=True))
    return {
        name: held._replace(tensors=[copies.get(id(tensor), tensor) for tensor in held.tensors])
        for name, held in found.items()
    }


def _items(value: object) -> Collection[object]:
    """Give a container's items, or else the value. Plain ones alone are of no interest."""
    items: Any = [value]
    if isinstance(value, list | tuple | deque | dict):
        items = value.values() if isinstance(value, dict) else value
    return () if _PLAIN.issuperset(map(type, items)) else items


def _as_tensor(value: object) -> torch.Tensor | None:
    """Give a tensor that changes whenever a tensor, a generator or a small NumPy array does."""
    if isinstance(value, torch.Tensor):
        return value
    if is_generator(value):
        return _bytes_as_tensor(state_of(value))
    if isinstance(value, np.ndarray) and value.size <= _MAX_ALWAYS_READ:
        return None if value.dtype.hasobject else _bytes_as_tensor(value.tobytes())
    return None


def _are_numbers(value: object) -> bool:
    if isinstance(value, list | deque | set):
        return bool(value) and _NUMBERS.issuperset(map(type, value))
    return type(value) in _NUMBERS


def _numbers_as_tensor(value: object) -> torch.Tensor:
    return _bytes_as_tensor(repr(sorted(value) if isinstance(value, set) else value).encode())


def _is_helper(value: object, module: nn.Module) -> bool:
    """Say whether an object is a plain one of the module's own package, and so a part of it."""
    package = package_of(type(value))
    if package == "torch" or package != package_of(type(module)):
        return False
    return not isinstance(value, nn.Module) and not has_own_state(value)


def _needs_an_item(value: object, module: nn.Module) -> bool:
    """Say whether an object saves itself, and its module has no way to save it."""
    if isinstance(value, Optimizer | LRScheduler):
        return True
    if isinstance(value, nn.Module) or not has_own_state(value):
        return False
    has_extra_state = type(module).get_extra_state is not nn.Module.get_extra_state
    return not (has_extra_state or customises_saving(module) or _has_saving_hook(module))


def _has_saving_hook(module: nn.Module) -> bool:
    """A trainer's base class has this hook, through which a subclass adds to a checkpoint."""
    return sum("on_save_checkpoint" in vars(kind) for kind in type(module).__mro__) > 1


def _bytes_as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(xxhash.xxh3_64_digest(data)), dtype=torch.uint8)


def _is_cache(name: str) -> bool:
    return "cache" in name.rpartition(".")[2]


def _keeps_values(parameter: torch.Tensor) -> bool:
    """Say whether a subclass is saved as a plain tensor, and so without its attributes."""
    return not hides_its_values(parameter) and not is_flattened(parameter)


def _digest(tensors: list[torch.Tensor]) -> _Digest | None:
    """Give None if they have no values that can be read."""
    if any(tensor.is_meta for tensor in tensors):
        return None
    try:
        values = xxhash.xxh3_64_hexdigest(b"".join(map(hash_of, tensors)))
    except UnsupportedError:
        return None
    dtypes = " ".join(sorted({name_of(tensor.dtype) for tensor in tensors}))
    shapes = repr([tuple(tensor.shape) for tensor in tensors])
    return _Digest(dtypes, xxhash.xxh3_64_hexdigest(shapes.encode()), values)


def hash_of(tensor: torch.Tensor) -> bytes:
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
    return not is_table and not _is_cache(name)


def _rank() -> int:
    distributed = torch.distributed
    return (
        distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0
    )
