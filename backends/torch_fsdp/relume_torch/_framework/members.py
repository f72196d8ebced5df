"""Parameters as a model names them. FSDP1 packs several into the one that an optimizer sees."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from relume import Leaf, UnsupportedError
from relume.plugin import Array
from relume_torch._framework.arrays import PiecedArray
from relume_torch._framework.layouts import Layout
from relume_torch._framework.tensors import dense_array, layout_of
from relume_torch._private import fsdp1
from relume_torch._private.fsdp1 import FlatGroup, Stretch

Allocate = Callable[[torch.dtype], torch.Tensor]

_OWNERS: Any = WeakIdKeyDictionary()
"""The flat parameter and index of each of FSDP1's original parameters, which do not know them."""


class Member:
    """An ordinary parameter. Its slots and its gradient are its companions."""

    is_packed = False
    """True if its companions are shared with the other members of `parameter`."""
    is_here = True
    """False if only other ranks have its companions."""

    def __init__(self, parameter: torch.Tensor) -> None:
        self.parameter = parameter
        self.identity: object = parameter
        self._layout: Layout | None = None
        self.shape = None if nn.parameter.is_lazy(parameter) else tuple(parameter.shape)

    def describe(self, companion: object) -> object:
        if isinstance(companion, torch.Tensor) and companion.layout is torch.strided:
            return dense_array(companion)
        return companion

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
        self._own = stretch if self.is_packed else stretch._replace(offset=0)
        self.companion_shape = fsdp1.resting_shape(flat, stretch)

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
        layout = _FlatLayout(self._own, device, allocate)
        layout.distributed = not self._is_whole
        return layout

    def fits(self, leaf: Leaf) -> bool:
        return leaf.shape in ((), self.shape)

    def values(self, shard: torch.Tensor) -> Array:
        array = PiecedArray(_FlatLayout(self._stretch, shard.device), shard.dtype, shard)
        array.value, array.storage = self.identity, id(self.identity)
        array.role, array.trainable = "parameter", self.parameter.requires_grad
        return array


class _FlatLayout(Layout):
    distributed = True

    def __init__(
        self, stretch: Stretch, device: torch.device, allocate: Allocate | None = None
    ) -> None:
        super().__init__(stretch.shape, device)
        self.boxes = list(self.boxes[0].span(stretch.start, stretch.start + stretch.length))
        self._offset, self._allocate = stretch.offset, allocate

    def allocate(self, dtype: torch.dtype) -> torch.Tensor:
        assert self._allocate
        return self._allocate(dtype)

    def cut(self, tensor: torch.Tensor) -> Sequence[torch.Tensor]:
        flat, start, views = tensor.detach().view(-1), self._offset, []
        for box in self.boxes:
            views.append(flat[start : start + box.size].view(box.shape))
            start += box.size
        return views


def members_of(parameter: torch.Tensor) -> Sequence[Member]:
    if not fsdp1.is_flattened(parameter):
        return (Member(parameter),)
    if stretches := fsdp1.stretches(parameter):
        return [FlatMember(parameter, stretch) for stretch in stretches]
    owner, index = _OWNERS.get(parameter, (None, 0))
    if owner is None or (flat := owner()) is None:
        return (Member(parameter),)
    return (FlatMember(flat, fsdp1.stretch(flat, index)),)


def is_taken(parameter: torch.Tensor, flattened: object) -> bool:
    """Say whether a module's parameter is FSDP1's, and so among `flattened_members`."""
    if not fsdp1.is_flattened(parameter):
        return False
    if not flattened:
        raise UnsupportedError(
            "FSDP1 has flattened its parameters; give the FullyShardedDataParallel module itself"
        )
    return True


def flattened_members(
    groups: Sequence[FlatGroup],
) -> dict[nn.Module, dict[str, tuple[FlatMember, FlatGroup]]]:
    """Give the parameters that FSDP1 has taken from each module, by name."""
    found: dict[nn.Module, dict[str, tuple[FlatMember, FlatGroup]]] = {}
    for group in groups:
        members = [FlatMember(group.parameter, stretch) for stretch in group.stretches]
        for module, name, index in group.homes():
            found.setdefault(module, {})[name] = members[index], group
            if not members[index].is_packed:
                _OWNERS[members[index].parameter] = weakref.ref(group.parameter), index
    return found
