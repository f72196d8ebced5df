"""Parameters as a model names them. FSDP1 packs several into the one that an optimizer sees."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from relume import Leaf, UnsupportedError
from relume.plugin import Array, Box
from relume_torch._framework.arrays import PiecedArray
from relume_torch._framework.layouts import Layout, memory_order
from relume_torch._framework.subclasses import is_composite
from relume_torch._framework.tensors import dense_array, layout_of
from relume_torch._private import fsdp1
from relume_torch._private.fsdp1 import FlatGroup, Stretch
from relume_torch._private.modules import module_parts

Allocate = Callable[[torch.dtype], torch.Tensor]

_OWNERS: Any = WeakIdKeyDictionary()
"""The flat parameter and index of each of FSDP1's original parameters, which do not know them."""


class Member:
    """One parameter as its model names it, and how tensors that go with it are laid out.

    Those tensors, its optimizer slots and its gradient, are its companions. This class is an
    ordinary parameter. A member lasts for one save or restore, and never changes the parameter.
    """

    is_packed = False
    """True if its companions are shared with the other members of `parameter`."""
    is_here = True
    """False if only other ranks have its companions."""

    def __init__(self, parameter: torch.Tensor) -> None:
        self.parameter = parameter
        """The tensor that an optimizer holds, and that has the `grad`."""
        self.identity: object = parameter
        """What the model's ID for it refers to."""
        self._layout: Layout | None = None
        self.shape = None if nn.parameter.is_lazy(parameter) else tuple(parameter.shape)
        """None until a lazy parameter has one."""

    def describe(self, companion: object) -> object:
        """Give an array for a dense companion, and any other as it is."""
        if not isinstance(companion, torch.Tensor) or companion.layout is not torch.strided:
            return companion
        if type(companion) is not torch.Tensor and is_composite(companion):
            return companion
        array = dense_array(companion)
        is_like = array.shape == self.shape and not array.distributed
        if is_like and (array.notes or not self.parameter.is_contiguous()):
            # One that lies as its parameter does must go on doing so, even if the model has become
            # channels-last since: fused kernels assume it.
            order = memory_order(companion)
            array.notes = None if order == memory_order(self.parameter) else {"order": order}
        return array

    def layout(self, shape: tuple[int, ...], allocate: Allocate) -> Layout:
        """Place a new companion of this shape. `allocate` gives one that members share."""
        if self.shape is None:
            return Layout(shape, self.parameter.device)
        self._layout = self._layout or layout_of(self.parameter)
        return self._layout.with_shape(shape)


class FlatMember(Member):
    """A stretch of a flat parameter, presented in its own shape so that it reshards."""

    def __init__(self, flat: torch.Tensor, stretch: Stretch) -> None:
        self.is_packed = stretch.original is None
        self.is_here = self.is_packed or stretch.length > 0
        self.parameter = flat if stretch.original is None else stretch.original
        self.identity, self.shape = stretch.identity, stretch.shape
        self._stretch = stretch
        # Whole companions are compared across ranks, since a gradient may be unreduced.
        self._is_whole = fsdp1.is_replicated(flat)
        # An original parameter has companions of its own, so its part starts at their beginning.
        self._companion_stretch = stretch if self.is_packed else stretch._replace(offset=0)
        self.companion_shape = fsdp1.optimizer_shape(flat, stretch)

    def describe(self, companion: object) -> object:
        if not isinstance(companion, torch.Tensor):
            return companion
        if companion.shape == self.companion_shape:
            return PiecedArray(self._place(companion.device, None), companion.dtype, companion)
        if companion.ndim:
            raise UnsupportedError(
                f"a tensor of shape {tuple(companion.shape)} is not element by element, so it "
                "cannot be divided among the parameters that FSDP1 flattened; use fully_shard"
            )
        return dense_array(companion)

    def layout(self, shape: tuple[int, ...], allocate: Allocate) -> Layout:
        if shape != self.shape:
            return Layout(shape, self.parameter.device)
        return self._place(self.parameter.device, allocate)

    def _place(self, device: torch.device, allocate: Allocate | None) -> Layout:
        layout = _FlatLayout(self._companion_stretch, device, allocate)
        layout.distributed = not self._is_whole
        return layout

    def fits(self, leaf: Leaf) -> bool:
        """Say whether FSDP1 can hold a saved companion: a scalar, or one value for each element."""
        return leaf.shape in ((), self.shape)

    def values(self, shard: torch.Tensor) -> Array:
        """Describe the parameter itself, within this rank's shard of the flat one."""
        array = PiecedArray(_FlatLayout(self._stretch, shard.device), shard.dtype, shard)
        array.value, array.storage = self.identity, id(self.identity)
        array.role, array.trainable = "parameter", self.parameter.requires_grad
        return array


class _FlatLayout(Layout):
    """A stretch of a flat tensor, as the boxes that it covers in its parameter's own shape."""

    distributed = True

    def __init__(
        self, stretch: Stretch, device: torch.device, allocate: Allocate | None = None
    ) -> None:
        super().__init__(stretch.shape, device)
        whole = Box.whole(self.shape)
        self.boxes = list(whole.span(stretch.start, stretch.start + stretch.length))
        self._offset, self._allocate = stretch.offset, allocate

    def allocate(self, dtype: torch.dtype) -> torch.Tensor:
        assert self._allocate
        return self._allocate(dtype)

    def cut(self, tensor: torch.Tensor) -> Sequence[torch.Tensor]:
        flat = tensor.detach().view(-1)
        start = self._offset
        views = []
        for box in self.boxes:
            views.append(flat[start : start + box.size].view(box.shape))
            start += box.size
        return views


FlatMembers = dict[nn.Module, dict[str, tuple[FlatMember, FlatGroup]]]
"""The parameters that FSDP1 has taken from each module, by name."""


def members_of(parameter: torch.Tensor) -> Sequence[Member]:
    """Give what one of an optimizer's parameters stands for in its model."""
    if not fsdp1.is_flattened(parameter):
        return (Member(parameter),)
    if stretches := fsdp1.stretches(parameter):
        return [FlatMember(parameter, stretch) for stretch in stretches]
    if parameter in _OWNERS:
        reference, index = _OWNERS[parameter]
        if (flat := reference()) is not None:
            return (FlatMember(flat, fsdp1.stretch(flat, index)),)
    return (Member(parameter),)


def ordinary_parameters(
    module: nn.Module, flattened: FlatMembers
) -> Iterator[tuple[str, torch.Tensor]]:
    """Give a module's own parameters by name, without those that are in `flattened`."""
    for name, parameter in module_parts(module).parameters.items():
        if parameter is None:
            continue
        if not fsdp1.is_flattened(parameter):
            yield name, parameter
        elif not flattened:
            raise UnsupportedError(
                "FSDP1 has flattened its parameters; give the FullyShardedDataParallel module "
                "itself"
            )


def index_flat_members(model: nn.Module) -> FlatMembers:
    """Find what FSDP1 has flattened, and note each original parameter's owner for `members_of`."""
    found: FlatMembers = {}
    for group in fsdp1.flat_groups(model):
        members = [FlatMember(group.parameter, stretch) for stretch in group.stretches]
        for module, name, index in group.owners():
            member = members[index]
            found.setdefault(module, {})[name] = member, group
            if not member.is_packed:
                _OWNERS[member.parameter] = weakref.ref(group.parameter), index
    return found
