"""Modules with hooks or overrides, which are saved and loaded through their own `state_dict`."""

from __future__ import annotations

from collections.abc import Hashable
from copy import copy
from typing import Any

import torch
from torch import nn

from relume import UnsupportedError
from relume.plugin import Array, Branch, Fields
from relume_torch._framework.tensors import CopiedArray, dense_array
from relume_torch._framework.values import constant
from relume_torch._framework.wrappers import plain_name
from relume_torch._private.modules import EXTRA_STATE


class HookedModule:
    """Owns a copy of one module's `state_dict`, for one save or restore.

    `describe` pairs its entries with the module's live tensors, so that those are filled in place
    and keep their roles. `load` puts the restored values in the copy, and has the module load it.
    """

    def __init__(self, module: nn.Module, prefix: str) -> None:
        self._module, self._prefix = module, prefix
        self._state = copy(_state_dict(module))
        self._names: dict[str, str] = {}
        """The name in the checkpoint for each key of the `state_dict`."""
        self._offered: dict[str, object] = {}
        """For each key, what comes back from a restore that did not replace it."""

    def describe(self, live: Fields) -> Fields:
        """Give the entries by name. `live` is what the module would list if it had no hooks."""
        arrays = {name: array for name, array in live.items() if isinstance(array, Array)}
        by_memory = {array.storage: array for array in arrays.values()}
        by_memory |= {id(array.value): array for array in arrays.values()}
        fields = Fields()
        for key in self._state:
            name = self._names[key] = self._prefix + plain_name(self._module, key)
            part = fields[name] = self._entry(key, arrays.get(name), by_memory)
            self._offered[key] = part.value if isinstance(part, Array) else part
        return fields

    def _entry(self, key: str, namesake: Array | None, by_memory: dict[Hashable, Array]) -> object:
        """`namesake` is the live array that has the entry's name, if one has."""
        value = self._state[key]
        if not isinstance(value, torch.Tensor) or key.endswith(EXTRA_STATE):
            return Branch(constant(value), lambda restored: restored, replaced=True)
        live = by_memory.get(id(value)) or _alias(value, namesake, by_memory)
        if live is None:
            return _derived(value, namesake)
        # A hook may give one tensor under a second name, and each name needs an array of its own.
        array = namesake if namesake and namesake.value is live.value else copy(live)
        self._state[key] = array.value
        return array

    def load(self, restored: Fields) -> None:
        for key, name in self._names.items():
            if restored[name] is not self._offered[key]:
                self._state[key] = restored[name]
        if type(self._module).load_state_dict is nn.Module.load_state_dict:
            # The keys are the module's own, even if its hooks are not each other's inverse.
            self._module.load_state_dict(self._state, strict=False)
        else:
            self._module.load_state_dict(self._state)


def _state_dict(module: nn.Module) -> dict[str, Any]:
    """Ask for the parameters themselves, unless an override may not know `keep_vars`."""
    if type(module).state_dict is nn.Module.state_dict and "state_dict" not in vars(module):
        return module.state_dict(keep_vars=True)
    return module.state_dict()


def _derived(tensor: torch.Tensor, namesake: Array | None) -> object:
    """Describe a tensor that a hook computed. It stands for the parameter of its name."""
    try:
        array = CopiedArray(dense_array(tensor))
    except UnsupportedError:
        return tensor
    array.role, array.trainable = "buffer", False
    if namesake:
        array.value, array.role, array.trainable = namesake.value, namesake.role, namesake.trainable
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
