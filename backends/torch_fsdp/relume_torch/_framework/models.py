"""Modules, under the names of their `state_dict` without any wrapper's segments."""

from __future__ import annotations

import torch
from torch import nn

from relume import Leaf, UnsupportedError
from relume.plugin import Branch, Fields, Scope
from relume_torch._framework.classes import is_instance
from relume_torch._framework.hooks import HookedModule
from relume_torch._framework.members import index_flat_members, ordinary_parameters
from relume_torch._framework.subclasses import describe_subclass, is_composite
from relume_torch._framework.tensors import (
    dense_array,
    lazy_array,
    resized_array,
)
from relume_torch._framework.unreduced import clear_unreduced
from relume_torch._framework.wrappers import unwrap
from relume_torch._private import fsdp2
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
    """Walks one model, for one save or restore.

    It lists plain modules itself, and leaves each subtree with hooks to a `HookedModule`. `content`
    notes what a restore has to tidy afterwards, and `rebuild` does that.
    """

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._hooked: list[HookedModule] = []
        self._parameters: list[torch.Tensor] = []
        self._left_on_meta: list[str] = []
        self._fully_sharded: list[nn.Module] = []
        self._flattened = index_flat_members(root)

    def content(self, scope: Scope) -> Fields:
        self._scope = scope
        fields = Fields()
        self._visit(self._root, "", fields, hooks=True)
        if scope.restoring and self._left_on_meta:
            scope.warn(
                f"the buffers {', '.join(self._left_on_meta)} are not persistent, so they stay on "
                "the meta device; compute them again"
            )
        return fields

    def rebuild(self, restored: Fields) -> nn.Module:
        for hooked in self._hooked:
            hooked.load(restored)
        for parameter in self._parameters:
            parameter.grad = None
        for module in self._fully_sharded:
            fsdp2.adopt_parameters(module)
        clear_unreduced(self._root)
        return self._root

    def _visit(self, module: nn.Module, prefix: str, fields: Fields, *, hooks: bool) -> None:
        """Add a subtree to `fields`. Without `hooks`, add only the tensors that it registers."""
        module = unwrap(module)
        if hooks and (customises_saving(module) or customises_loading(module)):
            if not self._holds_flattened(module):
                self._add_hooked(module, prefix, fields)
                return
            self._report_hooks_under_fsdp1(module)
        if fsdp2.is_fully_sharded(module):
            fsdp2.reshard(module)
            self._fully_sharded.append(module)
        for name, (member, group) in self._flattened.get(module, {}).items():
            fields[prefix + name] = member.values(group.shard)
        for name, tensor in ordinary_parameters(module, self._flattened):
            self._parameters.append(tensor)
            fields[prefix + name] = self._tensor(module, prefix + name, tensor, is_buffer=False)
        parts = module_parts(module)
        for name, tensor in parts.buffers.items():
            if tensor is None:
                continue
            if name not in parts.non_persistent:
                fields[prefix + name] = self._tensor(module, prefix + name, tensor, is_buffer=True)
            elif tensor.is_meta:
                self._left_on_meta.append(prefix + name)
        if hooks and type(module).get_extra_state is not nn.Module.get_extra_state:
            fields[prefix + EXTRA_STATE] = _extra_state(module)
        for name, child in parts.children.items():
            if child is not None:
                self._visit(child, f"{prefix}{name}.", fields, hooks=hooks)

    def _holds_flattened(self, module: nn.Module) -> bool:
        return bool(self._flattened) and any(part in self._flattened for part in module.modules())

    def _add_hooked(self, module: nn.Module, prefix: str, fields: Fields) -> None:
        hooked = HookedModule(module, prefix)
        live = Fields()
        self._visit(module, prefix, live, hooks=False)
        fields.update(hooked.describe(live))
        self._hooked.append(hooked)

    def _report_hooks_under_fsdp1(self, module: nn.Module) -> None:
        """Such hooks are never run, since FSDP1 would gather every parameter for them to see."""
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
        if is_composite(tensor):
            return describe_subclass(tensor, is_buffer=is_buffer)
        if nn.parameter.is_lazy(tensor):
            shape = self._saved_shape(name)
            array = lazy_array(tensor, (0,) if shape is None else shape)
        elif is_buffer and (shape := self._resized_shape(owner, name, tensor)) is not None:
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

    def _resized_shape(
        self, owner: nn.Module, name: str, buffer: torch.Tensor
    ) -> tuple[int, ...] | None:
        """Give a buffer's saved shape, if that is another one and its owner would take it."""
        if not _sizes_itself(owner) or buffer.is_meta:
            return None
        shape = self._saved_shape(name)
        return None if shape == buffer.shape else shape


def _sizes_itself(module: nn.Module) -> bool:
    """The observers of quantisation-aware training size their buffers on the first batch."""
    package = "torch.ao.quantization"
    return any(is_instance(module, package, name) for name in ("ObserverBase", "FakeQuantizeBase"))


def _extra_state(module: nn.Module) -> Branch:
    return Branch(lambda scope: module.get_extra_state(), module.set_extra_state, replaced=True)
