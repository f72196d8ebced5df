"""Modules, under the names of their `state_dict` without any wrapper's segments."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from typing import Any

import torch
from torch import nn

from relume import Leaf, UnsupportedError
from relume.plugin import Array, Branch, Fields, Scope
from relume_torch._framework.members import flattened_members, is_taken
from relume_torch._framework.tensors import (
    CopiedArray,
    dense_array,
    is_instance,
    lazy_array,
    resized_array,
)
from relume_torch._framework.unreduced import clear_unreduced
from relume_torch._framework.values import given
from relume_torch._framework.wrappers import plain_name, unwrap
from relume_torch._private import fsdp1, fsdp2
from relume_torch._private.modules import (
    EXTRA_STATE,
    customises_loading,
    customises_saving,
    module_parts,
)


def describe_module(module: nn.Module) -> Branch:
    model = _Model(module)
    return Branch(model.content, model.rebuild)


class _Model:
    """Lists plain modules itself, and leaves each subtree with hooks to its own `state_dict`."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._loaders: list[Callable[[Fields], None]] = []
        self._parameters: list[torch.Tensor] = []
        self._left_on_meta: list[str] = []
        self._fully_sharded: list[nn.Module] = []
        self._flattened = flattened_members(fsdp1.flat_groups(root))

    def content(self, scope: Scope) -> Fields:
        self._scope, fields = scope, Fields()
        self._visit(self._root, "", fields, hooks=True)
        if scope.restoring and self._left_on_meta:
            scope.warn(
                f"the buffers {', '.join(self._left_on_meta)} are not persistent, so they stay on "
                "the meta device; compute them again"
            )
        return fields

    def rebuild(self, restored: Fields) -> nn.Module:
        for load in self._loaders:
            load(restored)
        for parameter in self._parameters:
            parameter.grad = None
        for module in self._fully_sharded:
            fsdp2.adopt_parameters(module)
        clear_unreduced(self._root)
        return self._root

    def _visit(self, module: nn.Module, prefix: str, fields: Fields, *, hooks: bool) -> None:
        module = unwrap(module)
        if hooks and (customises_saving(module) or customises_loading(module)):
            if not (self._flattened and any(part in self._flattened for part in module.modules())):
                return self._delegate(module, prefix, fields)
            self._pass_over_hooks(module)
        if fsdp2.is_fully_sharded(module):
            fsdp2.reshard(module)
            self._fully_sharded.append(module)
        for name, (member, group) in self._flattened.get(module, {}).items():
            fields[prefix + name] = member.values(group.shard)
        parameters, buffers, transient, children = module_parts(module)
        for name, tensor in parameters.items():
            if tensor is not None and not is_taken(tensor, self._flattened):
                self._parameters.append(tensor)
                fields[prefix + name] = self._tensor(module, prefix + name, tensor, is_buffer=False)
        for name, tensor in buffers.items():
            if tensor is not None and name not in transient:
                fields[prefix + name] = self._tensor(module, prefix + name, tensor, is_buffer=True)
            elif tensor is not None and tensor.is_meta:
                self._left_on_meta.append(prefix + name)
        if hooks and type(module).get_extra_state is not nn.Module.get_extra_state:
            fields[prefix + EXTRA_STATE] = _extra_state(module)
        for name, child in children.items():
            if child is not None:
                self._visit(child, f"{prefix}{name}.", fields, hooks=hooks)

    def _pass_over_hooks(self, module: nn.Module) -> None:
        """FSDP1 would gather every parameter for a hook to see."""
        name = type(module).__name__
        if customises_saving(module):
            raise UnsupportedError(
                f"a {name} under FSDP1 customises its state_dict, which cannot be honoured "
                "without a gather; use fully_shard"
            )
        if self._scope.restoring:
            self._scope.warn(f"the load hooks of a {name} under FSDP1 are not run")

    def _saved_shape(self, name: str) -> tuple[int, ...] | None:
        leaf = self._scope.saved.get(name) if isinstance(self._scope.saved, dict) else None
        return leaf.shape if isinstance(leaf, Leaf) else None

    def _tensor(
        self, owner: nn.Module, name: str, tensor: torch.Tensor, *, is_buffer: bool
    ) -> object:
        if nn.parameter.is_lazy(tensor):
            shape = self._saved_shape(name)
            array = lazy_array(tensor, (0,) if shape is None else shape)
        elif (
            is_buffer
            and _sizes_itself(owner)
            and not tensor.is_meta
            and (shape := self._saved_shape(name)) is not None
            and shape != tensor.shape
        ):
            array = resized_array(tensor, shape)
        else:
            try:
                array = dense_array(tensor)
            except UnsupportedError:
                # The core describes it again: as sparse, or with a refusal that has its path.
                return tensor
        array.role = "buffer" if is_buffer else "parameter"
        array.trainable = tensor.requires_grad and not is_buffer
        return array

    def _delegate(self, module: nn.Module, prefix: str, fields: Fields) -> None:
        is_own = type(module).state_dict is nn.Module.state_dict
        is_own = is_own and "state_dict" not in vars(module)
        state = copy(module.state_dict(keep_vars=True) if is_own else module.state_dict())
        live = Fields()
        self._visit(module, prefix, live, hooks=False)
        arrays = {name: array for name, array in live.items() if isinstance(array, Array)}
        by_memory = {array.storage: array for array in arrays.values()}
        by_memory |= {id(array.value): array for array in arrays.values()}
        names, offered = {}, {}
        for key, value in state.items():
            name = names[key] = prefix + plain_name(module, key)
            namesake = arrays.get(name)
            if not isinstance(value, torch.Tensor) or key.endswith(EXTRA_STATE):
                part: Any = Branch(given(value), lambda got: got, replaced=True)
            elif found := by_memory.get(id(value)) or _alias(value, namesake, by_memory):
                part = namesake if namesake and namesake.value is found.value else copy(found)
                state[key] = part.value
            else:
                part = _derived(value, namesake)
            fields[name] = part
            offered[key] = part.value if isinstance(part, Array) else part

        def load(restored: Fields) -> None:
            for key, name in names.items():
                if restored[name] is not offered[key]:
                    state[key] = restored[name]
            if type(module).load_state_dict is nn.Module.load_state_dict:
                # The keys are the module's own, even if its hooks are not each other's inverse.
                module.load_state_dict(state, strict=False)
            else:
                module.load_state_dict(state)

        self._loaders.append(load)


def _sizes_itself(module: nn.Module) -> bool:
    """The observers of quantisation-aware training size their buffers on the first batch."""
    package = "torch.ao.quantization"
    return any(is_instance(module, package, name) for name in ("ObserverBase", "FakeQuantizeBase"))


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
    tensor: torch.Tensor, namesake: Array | None, by_memory: dict[Any, Array]
) -> Array | None:
    if tensor.is_meta:
        return namesake
    try:
        return by_memory.get(dense_array(tensor).storage)
    except UnsupportedError:
        return None


def _extra_state(module: nn.Module) -> Branch:
    return Branch(lambda scope: module.get_extra_state(), module.set_extra_state, replaced=True)
