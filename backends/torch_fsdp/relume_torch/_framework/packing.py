"""Turns the parts of an optimizer, a scheduler or a scaler into what a checkpoint can hold."""

from __future__ import annotations

import dataclasses
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from relume import UnsupportedError
from relume.plugin import Array, Fields, describe, nest
from relume_torch._formats.forms import Form, form_of
from relume_torch._framework.attributes import held_by, is_plumbing, state_attributes
from relume_torch._framework.classes import full_name
from relume_torch._framework.holders import is_optimizer
from relume_torch._framework.live_optimizer import Trained
from relume_torch._framework.owner import Owner
from relume_torch._private.fsdp1 import is_flattened

_ATOMS = (type(None), bool, int, float, complex, str, bytes, bytearray, range)
_FACTORIES = (dict, float, int, list, set, str)
_MAX_DEPTH = 20


class Packer:
    """Packs the parts of one owner in one save. It lists in `lost` what it has to leave out.

    With `strict`, for slots and options, such a part is left as it is, for the core to refuse.
    With `binds_lists`, a list that runs beside the parameters is stored by their IDs.
    """

    def __init__(self, owner: Owner, *, strict: bool = False, binds_lists: bool = False) -> None:
        self._owner, self._strict, self._binds_lists = owner, strict, binds_lists
        self.parameters = owner.by_identity
        self.lost: list[tuple[str, object]] = []
        """The name of each part that is left out, and the part."""
        self._inside: list[int] = []
        """The IDs of the containers and helpers that lead to the present part."""
        self._helpers: set[int] = set()

    def attributes(self, value: object, without: Collection[str] = (), name: str = "") -> Fields:
        fields = Fields()
        for key, part in state_attributes(value).items():
            if key not in without:
                packed = self.pack(part, f"{name}.{key}" if name else key)
                if form_of(packed) is not Form.NOT_STATE:
                    fields[key] = packed
        return fields

    def report(self) -> None:
        """Have the save warn of each lost part that the state does not hold as an item."""
        for name, part in self.lost:
            self._owner.scope.expect(
                part,
                f"its {name!a} is a {type(part).__name__}, which is not saved; if training "
                "changes it, give it state_dict and load_state_dict, or put it in the state too",
            )

    def pack(self, value: Any, name: str) -> Any:
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if type(value) in _ATOMS or isinstance(value, np.generic | PurePath | Enum | torch.dtype):
            return value
        if id(value) in self._owner.around or id(value) in self._inside or is_plumbing(value):
            return Form.NOT_STATE.of()
        if isinstance(value, torch.device):
            return value if self._strict else Form.NOT_STATE.of()
        if len(self._inside) > _MAX_DEPTH:
            return self._lose(value, name)
        self._inside.append(id(value))
        packed = self._composite(value, name)
        self._inside.pop()
        return packed

    def _tensor(self, tensor: torch.Tensor) -> object:
        if entry := self.parameters.get(id(tensor)):
            return Form.PARAMETER.of({"id": entry.keys})
        if self._strict:
            return tensor
        if self._owner.scope.id_of(tensor) is not None or tensor.is_meta:
            return Form.NOT_STATE.of()
        return tensor if _is_storable(tensor) else self._lose(tensor, "tensor")

    def _composite(self, value: Any, name: str) -> Any:
        if isinstance(value, dict) and not hasattr(type(value), "state_dict"):
            return self._mapping(value, name)
        if type(value) in (list, tuple, deque):
            return self._sequence(value, name)
        if type(value) in (set, frozenset):
            return self._set(value, name)
        if isinstance(value, nn.Module):
            return self._module(value, name)
        around = self._owner.around.union(self._inside[:-1])
        if inner := self._owner.describe_inner(value, around):
            return inner
        if is_optimizer(value):
            # That of a scheduler or a scaler, which is an item of its own.
            return Form.NOT_STATE.of()
        if self._owner.is_helper_class(type(value)) and not _runs_training(value):
            return self._helper(value, name)
        return self._other(value, name)

    def _mapping(self, mapping: dict[Any, Any], name: str) -> Any:
        if form_of(mapping):
            return mapping
        owner, form = self._owner, self._owner.keyed_form(mapping)
        bound, others = {}, _empty_like(mapping)
        for key, part in mapping.items():
            if form and (entry := owner.entry_for(key)):
                bound[entry.keys] = self._companion(entry, part, name)
            elif _is_plain_key(key):
                others[key] = self.pack(part, f"{name}[{key!r}]")
            else:
                return self._lose(mapping, name)
        return form.of({"values": nest(bound), "others": Fields(others)}) if form else others

    def _sequence(self, items: Any, name: str) -> Any:
        if self._binds_lists and (row := self._owner.row_like(items)):
            pairs = zip(row, items, strict=True)
            bound = {entry.keys: self._companion(entry, item, name) for entry, item in pairs}
            return Form.IN_ORDER.of({"values": nest(bound)})
        packed = [self.pack(item, f"{name}[{index}]") for index, item in enumerate(items)]
        if packed and all(form_of(item) is Form.NOT_STATE for item in packed):
            return Form.NOT_STATE.of()
        return deque(packed, items.maxlen) if type(items) is deque else type(items)(packed)

    def _set(self, items: Any, name: str) -> Any:
        if form := self._owner.keyed_form(dict.fromkeys(items)):
            packed = self._mapping(dict.fromkeys(items, True), name)
            return Fields(packed, is_set=True) if form_of(packed) is form else packed
        return items if all(map(_is_plain_key, items)) else self._lose(items, name)

    def _companion(self, entry: Trained, value: object, name: str) -> object:
        packed = self.pack(value, name)
        if isinstance(packed, torch.Tensor) and not entry.member.is_packed:
            return entry.member.describe(packed)
        return packed

    def _module(self, module: nn.Module, name: str) -> object:
        """The model is saved as an item. A module that only the owner has is its own state."""
        tensors = [*module.parameters(), *module.buffers()]
        if tensors and not any(map(self._is_known, tensors)):
            return _loadable(module)
        # An average may share a frozen part with the model. FSDP1's flat parameters have no ID.
        ordinary = (each for each in module.parameters() if not is_flattened(each))
        if self._strict or all(map(self._is_known, ordinary)):
            return Form.NOT_STATE.of()
        return self._lose(module, name)

    def _is_known(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._owner.by_identity or bool(self._owner.scope.id_of(tensor))

    def _helper(self, value: Any, name: str) -> Any:
        if self._strict and dataclasses.is_dataclass(value):
            return value
        if id(value) in self._helpers and self._strict:
            self._owner.scope.warn(f"several slots share {name!a}, and each will get its own copy")
        self._helpers.add(id(value))
        count = len(self.lost)
        values = self.attributes(value, name=name)
        is_partial = len(self.lost) > count or len(values) < len(state_attributes(value))
        if is_partial and not self._strict and hasattr(value, "load_state_dict"):
            del self.lost[count:]
            return _loadable(value)
        parts = {"class": full_name(type(value)), "values": values, "is_whole": not is_partial}
        # A slot's helper has to be made anew, which takes all of its attributes.
        return value if is_partial and self._strict else Form.HELPER.of(parts)

    def _other(self, value: Any, name: str) -> Any:
        """Leave an object to the core and the other frameworks, if they know it."""
        if _runs_training(value) or not _is_storable(value):
            return self._lose(value, name)
        if isinstance(describe(value), Array):
            return Form.ARRAY.of({"value": value})
        if isinstance(value, tuple) or (self._strict and dataclasses.is_dataclass(value)):
            return value
        return _loadable(value)

    def _lose(self, value: object, name: str) -> object:
        if self._strict:
            return value
        self.lost.append((name, value))
        return Form.NOT_STATE.of()


def _loadable(value: object) -> Fields:
    return Form.LOADABLE.of({"class": full_name(type(value)), "value": value})


def _is_storable(value: object) -> bool:
    try:
        return describe(value) is not None
    except UnsupportedError:
        return False


def _runs_training(value: object) -> bool:
    """Say whether an object is a trainer or its data, which is far more than the owner's state."""
    parts = [value, *held_by(value)]
    if any(isinstance(part, DataLoader) for part in parts):
        return True
    return any(isinstance(part, nn.Module) for part in parts) and any(map(is_optimizer, parts))


def _is_plain_key(key: object) -> bool:
    return all(map(_is_plain_key, key)) if type(key) is tuple else type(key) in _ATOMS


def _empty_like(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """Give an empty dict of the nearest class that a checkpoint knows."""
    if isinstance(mapping, defaultdict) and mapping.default_factory in _FACTORIES:
        return defaultdict(mapping.default_factory)
    return type(mapping)() if type(mapping) in (Counter, OrderedDict) else {}
