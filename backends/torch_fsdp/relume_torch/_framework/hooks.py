"""Modules with hooks or overrides, which are saved and loaded through their own `state_dict`."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from copy import copy
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from relume import ContractError, UnsupportedError
from relume.plugin import Array, Branch, Fields, Scope
from relume_torch._framework.arrays import PiecedArray
from relume_torch._framework.conversion import Conversion
from relume_torch._framework.dtypes import dtype_of
from relume_torch._framework.layouts import Layout
from relume_torch._framework.subclasses import is_composite, shares_parts
from relume_torch._framework.tensors import CopiedArray, dense_array
from relume_torch._framework.trial import load_state
from relume_torch._framework.unloaded import UnloadedArray, has_no_loading_code
from relume_torch._framework.untaken import QUANT_STATE, is_same, put_back
from relume_torch._framework.values import constant
from relume_torch._framework.versions import Versions
from relume_torch._framework.wrappers import named_modules, plain_name
from relume_torch._private.modules import EXTRA_STATE

_MAX_HASHED = 1 << 18


class HookedModule:
    """Owns a copy of one module's `state_dict`, for one save or restore.

    `describe` pairs its entries with the module's live tensors, so that those are filled in place
    and keep their roles. `load` puts the restored values in the copy, and has the module load it.
    """

    def __init__(self, module: nn.Module, prefix: str) -> None:
        self._module, self._prefix = module, prefix
        self._given = _state_dict(module)
        self._state = copy(self._given)
        self._names = {key: prefix + plain_name(module, key) for key in self._state}
        """The name in the checkpoint for each key of the `state_dict`."""
        self._offered: dict[str, object] = {}
        """For each key, what comes back from a restore that did not replace it."""
        self._conversion = Conversion(module, prefix, self._state, self._names)

    @property
    def optional(self) -> frozenset[str]:
        return frozenset(self._names[key] for key in self._conversion.dropped)

    def adapt(self, saved: Mapping[Any, object], versions: Versions, live: Fields) -> None:
        """Before a restore, find what the module's loading code will convert or resize."""
        self._conversion.find(saved, versions, live)
        self._names = {key: self._prefix + key for key in self._conversion.as_saved} | self._names

    def describe(self, live: Fields) -> Fields:
        """Give the entries by name. `live` is what the module would list if it had no hooks."""
        arrays = {name: array for name, array in live.items() if isinstance(array, Array)}
        by_memory = {array.storage: array for array in arrays.values()}
        by_memory |= {id(array.value): array for array in arrays.values()}
        fields = Fields()
        for key, name in self._names.items():
            part = fields[name] = self._entry(key, live, by_memory)
            self._offered[key] = part.value if isinstance(part, Array) else part
        return fields

    def _entry(self, key: str, live: Fields, by_memory: dict[Hashable, Array]) -> object:
        name, value = self._names[key], self._state.get(key)
        namesake = live[name] if isinstance(live.get(name), Array) else None
        if leaf := self._conversion.as_saved.get(key):
            dtype = value.dtype if value is not None and value.numel() else dtype_of(leaf)
            array: Array = PiecedArray(Layout(leaf.shape, self._conversion.device(key)), dtype)
            array.value = value
            # Nothing says whether a key of an older version should train.
            return array if value is None else _standing_for(array, name, live)
        if not isinstance(value, torch.Tensor) or key.endswith(EXTRA_STATE):
            return Branch(constant(value), lambda restored: restored, replaced=True)
        if is_composite(value) and name in live and shares_parts(value, self._registered(name)):
            self._state[key] = self._registered(name)
            return live[name]
        own = by_memory.get(id(value)) or _alias(value, namesake, by_memory)
        # What is to be converted is read apart, to tell it from what is kept.
        if own is None or name.startswith(self._conversion.prefixes):
            try:
                return _standing_for(self._copied(key, value, namesake), name, live)
            except UnsupportedError:
                # The core describes it again: in parts, or with a refusal that has its path.
                return value
        # A hook may give one tensor under a second name, and each name needs an array of its own.
        array = namesake if namesake and namesake.value is own.value else copy(own)
        self._state[key] = array.value
        return array

    def _copied(self, key: str, value: torch.Tensor, namesake: Array | None) -> Array:
        present = dense_array(value)
        is_small = (
            type(value) is torch.Tensor and value.numel() <= _MAX_HASHED and not value.is_meta
        )
        if namesake is None and is_small and self._has_no_loading_code:
            return UnloadedArray(present, key, self._given, partial(_state_dict, self._module))
        return CopiedArray(present)

    @cached_property
    def _has_no_loading_code(self) -> bool:
        return has_no_loading_code(self._module)

    def _registered(self, name: str) -> object:
        """Give the module's own parameter or buffer of a name."""
        attribute = name.rpartition(".")[2]
        return getattr(self._by_prefix.get(name.removesuffix(attribute)), attribute, None)

    @cached_property
    def _by_prefix(self) -> dict[str, nn.Module]:
        return dict(named_modules(self._module, self._prefix))

    def load(self, restored: Fields, scope: Scope) -> None:
        read = {
            key: restored[name]
            for key, name in self._names.items()
            if restored[name] is not self._offered[key]
        }
        state = copy(self._state)
        state.update(read)
        for key in set(self._conversion.dropped) - read.keys():
            del state[key]
        kept = self._copy_kept(state.keys() - read.keys())
        unexpected = load_state(self._module, state).unexpected
        if kept:
            converted = _state_dict(self._module)
            for key, values in kept.items():
                converted[key].detach().copy_(values)
        untaken = self._untaken(read, unexpected)
        self._account_for(untaken, self._unproven(read, untaken), scope)

    def _copy_kept(self, unread: set[str]) -> dict[str, torch.Tensor]:
        """A value that is kept is of today's version already, so its conversion must be undone."""
        return {
            key: self._given[key].detach().clone()
            for key in unread
            if self._names[key].startswith(self._conversion.prefixes)
            and isinstance(self._given[key], torch.Tensor)
        }

    def _untaken(self, read: dict[str, Any], unexpected: list[str]) -> dict[str, Any]:
        """Give the restored entries that the module has passed over, or may have."""
        names = {self._prefix + plain_name(self._module, key) for key in unexpected}
        # A hook has renamed one, so it may be any that is no parameter or buffer.
        is_renamed = not names <= {*self._names.values()}
        return {
            key: value
            for key, value in read.items()
            if self._names[key] in names
            or (is_renamed and key in self._given and self._registered(self._names[key]) is None)
        }

    def _unproven(self, read: dict[str, Any], untaken: dict[str, Any]) -> dict[str, Any]:
        """Give the other tensors that only the module's own code can have loaded."""
        return {
            key: value
            for key, value in read.items()
            if key not in untaken
            and type(value) is torch.Tensor
            and not self._names[key].startswith(self._conversion.prefixes)
            and not isinstance(self._registered(self._names[key]), nn.Parameter)
        }

    def _account_for(self, untaken: dict[str, Any], unproven: dict[str, Any], scope: Scope) -> None:
        """Put back the restored entries that the module did not take, or say that they are lost."""
        if not untaken and not unproven:
            return
        given = {self._names[key]: value for key, value in self._given.items()}
        put_back(self._by_prefix, {self._names[key]: part for key, part in untaken.items()}, given)
        now = _state_dict(self._module)
        lost = [
            key for key, value in (untaken | unproven).items() if not is_same(value, now.get(key))
        ]
        if not lost:
            return
        message = (
            f"the {type(self._module).__name__} saves {[self._names[key] for key in lost]!a}, "
            "and does not load them; give it a load hook that does, or name them in keep="
        )
        if any(isinstance(untaken.get(key), torch.Tensor) for key in lost):
            raise ContractError(f"{scope.path or 'the root'}: {message}")
        # A plain value may be a mere remark, and a module may drop a tensor on purpose.
        scope.warn(message)


def _state_dict(module: nn.Module) -> dict[str, Any]:
    """Ask for the parameters themselves, unless an override may not know `keep_vars`."""
    if type(module).state_dict is nn.Module.state_dict and "state_dict" not in vars(module):
        return module.state_dict(keep_vars=True)
    return module.state_dict()


def _standing_for(array: Array, name: str, live: Fields) -> Array:
    """Have a tensor that a hook computed stand for the parameter of its name, if there is one."""
    array.role, array.trainable = "buffer", False
    namesake = live.get(name)
    owner = live.get(name.replace(f".{QUANT_STATE}.", ".").rpartition(".")[0])
    if isinstance(namesake, Array):
        array.value, array.role, array.trainable = namesake.value, namesake.role, namesake.trainable
        array.set_trainable = namesake.set_trainable
    elif isinstance(owner, Array) and owner.role == "parameter" and not owner.trainable:
        # `weight.absmax` is a part of the frozen `weight`, so `omit=` covers and checks it too.
        array.role = "parameter"
    return array


def _alias(
    tensor: torch.Tensor, namesake: Array | None, by_memory: dict[Hashable, Array]
) -> Array | None:
    """Find the live array whose memory a tensor shares, as a detached parameter does."""
    if tensor.is_meta:
        return namesake
    try:
        return by_memory.get(dense_array(tensor).storage)
    except UnsupportedError:
        return None
