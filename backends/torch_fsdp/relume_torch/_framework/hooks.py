"""Modules with hooks or overrides, which are saved and loaded through their own `state_dict`."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from copy import copy
from functools import cached_property
from typing import Any, TypeGuard

import torch
from torch import nn

from relume import ContractError, Leaf, UnsupportedError
from relume.plugin import Array, Branch, Fields, Scope
from relume_torch._framework.arrays import PiecedArray
from relume_torch._framework.dtypes import dtype_of
from relume_torch._framework.layouts import Layout, real_device
from relume_torch._framework.subclasses import is_composite, shares_parts
from relume_torch._framework.tensors import CopiedArray, dense_array
from relume_torch._framework.trial import load_state, would_load
from relume_torch._framework.untaken import QUANT_STATE, is_same, put_back
from relume_torch._framework.values import constant
from relume_torch._framework.versions import Versions
from relume_torch._framework.wrappers import named_modules, plain_name
from relume_torch._private.modules import EXTRA_STATE, customises_loading, metadata_of, module_parts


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
        self._converting: tuple[str, ...] = ()
        """The prefixes of the modules that were saved at another version."""
        self._as_saved: dict[str, Leaf] = {}
        """The keys that the module takes in their saved shape, which is not its own."""
        self._dropped: list[str] = []
        """Its own keys that it works out from those of an older version."""

    @property
    def optional(self) -> frozenset[str]:
        return frozenset(self._names[key] for key in self._dropped)

    def adapt(self, saved: Mapping[Any, object], versions: Versions, live: Fields) -> None:
        """Before a restore, find what the module's loading code will convert or resize."""
        self._tell_versions(versions)
        new, dropped = {}, []
        for key, name in self._names.items():
            own, leaf = self._state[key], saved.get(name)
            is_converted = name.startswith(self._converting)
            if is_converted and name not in saved:
                dropped.append(key)
            elif isinstance(own, torch.Tensor) and _has_other_shape(leaf, own):
                if f".{QUANT_STATE}." in key:
                    # These are packed settings, whose length varies with their digits.
                    self._as_saved[key] = leaf
                elif is_converted or getattr(live.get(name), "role", None) != "parameter":
                    new[key] = leaf
        for name in self._lacking(saved):
            if isinstance(leaf := saved.get(name), Leaf):
                new[name.removeprefix(self._prefix)] = leaf
        if (new or dropped) and self._would_load(new, dropped):
            self._as_saved |= new
            self._dropped = dropped
            self._names = {key: self._prefix + key for key in new} | self._names

    def _lacking(self, saved: Mapping[Any, object]) -> list[str]:
        """Name what the module may load though it does not save it: former keys, unset buffers."""
        names = [
            prefix + name
            for prefix, part in self._by_prefix.items()
            for name, buffer in module_parts(part).buffers.items()
            if buffer is None
        ]
        if self._converting:
            names += [name for name in saved if str(name).startswith(self._converting)]
        own = set(self._names.values())
        return [name for name in names if name not in own]

    def _tell_versions(self, versions: Versions) -> None:
        changed = set()
        for path, entry in metadata_of(self._state).items():
            prefix = self._prefix + (plain_name(self._module, f"{path}.") if path else "")
            if "version" in entry and versions.get(prefix, entry["version"]) != entry["version"]:
                entry["version"] = versions[prefix]
                changed.add(prefix)
        self._converting = tuple(
            prefix
            for prefix in changed
            if prefix in self._by_prefix and customises_loading(self._by_prefix[prefix])
        )

    def _would_load(self, new: dict[str, Leaf], dropped: list[str]) -> bool:
        state = copy(self._state)
        for key in dropped:
            del state[key]
        for key, leaf in new.items():
            state[key] = torch.ones(leaf.shape, dtype=dtype_of(leaf), device=self._device(key))
        resized = [key for key in new if not (self._prefix + key).startswith(self._converting)]
        converted = {*new, *dropped}.difference(resized)
        return would_load(self._module, state, converted=converted, resized=resized)

    def _device(self, key: str) -> torch.device:
        """Place an entry where the module has it, or else where it has its first tensor."""
        candidates = self._given.get(key), *self._given.values(), torch.empty(0)
        return real_device(next(own for own in candidates if isinstance(own, torch.Tensor)).device)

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
        if leaf := self._as_saved.get(key):
            dtype = value.dtype if value is not None and value.numel() else dtype_of(leaf)
            array: Array = PiecedArray(Layout(leaf.shape, self._device(key)), dtype)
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
        if own is None or name.startswith(self._converting):
            try:
                return _standing_for(CopiedArray(dense_array(value)), name, live)
            except UnsupportedError:
                # The core describes it again: in parts, or with a refusal that has its path.
                return value
        # A hook may give one tensor under a second name, and each name needs an array of its own.
        array = namesake if namesake and namesake.value is own.value else copy(own)
        self._state[key] = array.value
        return array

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
        for key in set(self._dropped) - read.keys():
            del state[key]
        kept = self._copy_kept(state.keys() - read.keys())
        unexpected = load_state(self._module, state).unexpected
        if kept:
            converted = _state_dict(self._module)
            for key, values in kept.items():
                converted[key].detach().copy_(values)
        self._account_for(self._untaken(read, unexpected), scope)

    def _copy_kept(self, unread: set[str]) -> dict[str, torch.Tensor]:
        """A value that is kept is of today's version already, so its conversion must be undone."""
        return {
            key: self._given[key].detach().clone()
            for key in unread
            if self._names[key].startswith(self._converting)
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

    def _account_for(self, untaken: dict[str, Any], scope: Scope) -> None:
        """Put back the restored entries that the module did not take, or say that they are lost."""
        if not untaken:
            return
        given = {self._names[key]: value for key, value in self._given.items()}
        put_back(self._by_prefix, {self._names[key]: part for key, part in untaken.items()}, given)
        now = _state_dict(self._module)
        lost = [key for key, value in untaken.items() if not is_same(value, now.get(key))]
        if not lost:
            return
        message = (
            f"the {type(self._module).__name__} saves {[self._names[key] for key in lost]!a}, "
            "and does not load them; give it a load hook that does, or name them in keep="
        )
        if any(isinstance(untaken[key], torch.Tensor) for key in lost):
            raise ContractError(f"{scope.path or 'the root'}: {message}")
        # A plain value may be a mere remark, such as the time of the save.
        scope.warn(message)


def _state_dict(module: nn.Module) -> dict[str, Any]:
    """Ask for the parameters themselves, unless an override may not know `keep_vars`."""
    if type(module).state_dict is nn.Module.state_dict and "state_dict" not in vars(module):
        return module.state_dict(keep_vars=True)
    return module.state_dict()


def _has_other_shape(leaf: object, tensor: torch.Tensor) -> TypeGuard[Leaf]:
    if not isinstance(leaf, Leaf) or leaf.omitted or nn.parameter.is_lazy(tensor):
        return False
    return leaf.shape != tensor.shape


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
