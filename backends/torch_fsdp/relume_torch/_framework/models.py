"""Modules, under the names of their `state_dict` without any wrapper's segments."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import nn

from relume import Leaf, UnsupportedError
from relume.plugin import Branch, Fields, Scope
from relume_torch._framework.classes import is_instance
from relume_torch._framework.destinations import Destination, destinations_in
from relume_torch._framework.gradients import with_kept_gradients
from relume_torch._framework.hooks import HookedModule
from relume_torch._framework.members import index_flat_members, ordinary_parameters
from relume_torch._framework.metrics import METRIC_STATE, MetricState, is_metric
from relume_torch._framework.settings import rank
from relume_torch._framework.subclasses import (
    describe_subclass,
    has_master,
    is_composite,
    is_saved_subclass,
)
from relume_torch._framework.tensors import (
    ORDINARY,
    dense_array,
    lazy_array,
    resized_array,
    trains_as,
)
from relume_torch._framework.unreduced import clear_unreduced
from relume_torch._framework.unsaved import UnsavedState
from relume_torch._framework.versions import Versions, note_versions, saved_versions
from relume_torch._framework.wrappers import added_by, is_ordinary, unwrap, wrappers_of
from relume_torch._private import fsdp2
from relume_torch._private.modules import (
    EXTRA_STATE,
    ModuleParts,
    customises_loading,
    customises_saving,
    module_parts,
    version_of,
)


def describe_module(module: nn.Module) -> Branch:
    model = _Model(module)
    return Branch(model.content, model.rebuild, confirm=model.confirm, functions=model.functions)


class _Model:
    """Walks one model, for one save or restore.

    It lists plain modules itself, and leaves each subtree with hooks to a `HookedModule`. `content`
    notes what a restore has to tidy afterwards, and `rebuild` does that.
    """

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._hooked: list[HookedModule] = []
        self._metrics: dict[str, MetricState] = {}
        self._versions: dict[str, int] = {}
        self._parameters: list[torch.Tensor] = []
        self._left_on_meta: list[str] = []
        self._destinations: list[Destination] = []
        self._fully_sharded: list[nn.Module] = []
        self._flattened = index_flat_members(root)
        self._unsaved = UnsavedState(self._flattened)
        self._replicated: set[int] = set()
        """The IDs of the parameters under DDP, which chose those that it reduces once for all."""

    def content(self, scope: Scope) -> Fields:
        self._scope = scope
        self._saved = scope.saved if isinstance(scope.saved, dict) else {}
        if scope.restoring:
            self._destinations = destinations_in(self._root)
        fields = Fields()
        self._visit(self._root, "", fields, hooks=True)
        aside = list(self._metrics) if fields else []
        for name, metric in self._metrics.items():
            fields[name] = metric.describe(scope, is_saved=name in self._saved)
        fields.optional = frozenset(self._metrics).union(*(own.optional for own in self._hooked))
        if not scope.restoring:
            note_versions(fields, self._versions)
            fields.notes = (
                self._unsaved.notes(scope) | ({"aside": aside} if aside else {})
            ) or None
            return fields
        self._live = dict(fields)
        self._warn_of_unsaved_metrics()
        if self._left_on_meta:
            scope.warn(
                f"the buffers {', '.join(self._left_on_meta)} are not persistent, so they stay on "
                "the meta device; compute them again"
            )
        return fields

    def rebuild(self, restored: Fields) -> nn.Module:
        for hooked in self._hooked:
            hooked.load(restored, self._scope)
        for metric in self._metrics.values():
            metric.apply()
        for module in self._fully_sharded:
            fsdp2.adopt_parameters(module)
        self._clear_gradients()
        return self._root

    def confirm(self) -> None:
        self._unsaved.compare(self._scope, self._live)

    def functions(self) -> dict[str, object]:
        # What the checkpoint notes of a model is the first rank's.
        return {} if self._scope.restoring and rank() else self._unsaved.functions()

    def _warn_of_unsaved_metrics(self) -> None:
        """Only the first release's checkpoints name a class and no versions. Others are weights."""
        if not self._metrics or not getattr(self._saved, "kind", "") or self._saved_versions:
            return
        lacking = [
            key.rpartition(".")[0] or "the metric"
            for key, metric in self._metrics.items()
            if key not in self._saved
            and any(key.replace(METRIC_STATE, name) not in self._saved for name in metric.names())
        ]
        if lacking:
            self._scope.warn(f"the checkpoint lacks the state of {lacking}, which stays as it is")

    def _clear_gradients(self) -> None:
        """They belong to the old weights, unless the user has asked to keep them."""
        spared = with_kept_gradients(self._scope)
        for parameter in self._parameters:
            if id(parameter) not in spared:
                parameter.grad = None
        clear_unreduced(self._root, spared)

    def _visit(self, module: nn.Module, prefix: str, fields: Fields, *, hooks: bool) -> None:
        """Add a subtree to `fields`. Without `hooks`, add only the tensors that it registers."""
        if not is_ordinary(module):
            for wrapper in wrappers_of(module):
                self._note_wrapper(wrapper)
            module = unwrap(module)
            if hooks and (customises_saving(module) or customises_loading(module)):
                if not self._holds_flattened(module):
                    self._add_hooked(module, prefix, fields)
                    return
                self._report_hooks_under_fsdp1(module)
            if fsdp2.is_fully_sharded(module):
                fsdp2.reshard(module)
                self._fully_sharded.append(module)
        parts = module_parts(module)
        if parts.parameters or parts.buffers or self._flattened:
            self._add_tensors(module, parts, prefix, fields)
        self._versions[prefix] = version_of(module)
        kind: type = type(module)
        if is_metric(kind):
            self._metrics[prefix + METRIC_STATE] = MetricState(module)
        elif module not in self._unsaved.prefixes:
            self._unsaved.prefixes[module] = prefix
        if hooks and type(module).get_extra_state is not nn.Module.get_extra_state:
            fields[prefix + EXTRA_STATE] = _extra_state(module)
        for name, child in parts.children.items():
            if child is not None:
                self._visit(child, f"{prefix}{name}.", fields, hooks=hooks)

    def _note_wrapper(self, wrapper: nn.Module) -> None:
        if isinstance(wrapper, nn.parallel.DistributedDataParallel):
            self._replicated.update(map(id, wrapper.parameters()))
        if not self._scope.restoring and (names := added_by(wrapper)):
            self._scope.warn(
                f"{names} are not saved, since they belong to a {type(wrapper).__name__}; move "
                "them into the module that it wraps"
            )

    def _add_tensors(
        self, module: nn.Module, parts: ModuleParts, prefix: str, fields: Fields
    ) -> None:
        if module in self._flattened:
            for name, (member, group) in self._flattened[module].items():
                fields[prefix + name] = member.values(group.shard)
        for name, tensor in ordinary_parameters(module, self._flattened):
            self._parameters.append(tensor)
            fields[prefix + name] = self._tensor(module, prefix + name, tensor, is_buffer=False)
        for name, tensor in parts.buffers.items():
            if tensor is None:
                continue
            if name not in parts.non_persistent:
                fields[prefix + name] = self._tensor(module, prefix + name, tensor, is_buffer=True)
            elif tensor.is_meta:
                self._left_on_meta.append(prefix + name)

    def _holds_flattened(self, module: nn.Module) -> bool:
        return bool(self._flattened) and any(part in self._flattened for part in module.modules())

    def _add_hooked(self, module: nn.Module, prefix: str, fields: Fields) -> None:
        hooked = HookedModule(module, prefix)
        live = Fields()
        self._visit(module, prefix, live, hooks=False)
        if self._saved:
            hooked.adapt(self._saved, self._saved_versions, live)
        fields.update(hooked.describe(live))
        self._hooked.append(hooked)

    @cached_property
    def _saved_versions(self) -> Versions:
        return saved_versions(self._saved)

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
        leaf = self._saved.get(name)
        return leaf.shape if isinstance(leaf, Leaf) else None

    def _tensor(
        self, owner: nn.Module, name: str, tensor: torch.Tensor, *, is_buffer: bool
    ) -> object:
        # torch's own files have the parts even of a subclass that relume saves as a plain tensor.
        is_subclass = type(tensor) not in ORDINARY
        if is_subclass and (
            is_composite(tensor)
            or (is_saved_subclass(self._saved.get(name)) and has_master(tensor))
        ):
            return describe_subclass(tensor, is_buffer=is_buffer)
        if is_subclass and nn.parameter.is_lazy(tensor):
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
        trains_as(array, tensor, is_buffer=is_buffer)
        if not is_buffer:
            # A scripted or a functional module has plain tensors for parameters.
            array.role, array.trainable = "parameter", tensor.requires_grad
        if self._replicated and id(tensor) in self._replicated:
            array.set_trainable = None
        if array.abstract and self._scope.restoring and "forward" in vars(owner):
            self._scope.warn(
                f"{name} is on the meta device, in a module whose forward is wrapped. If that is "
                "for offloading, it will load other values over these; restore before you offload"
            )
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
