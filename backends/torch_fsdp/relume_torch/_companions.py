"""Slots and gradients: the tensors that are placed and sharded as their parameter is."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from relume import Leaf
from relume.plugin import Array
from relume_torch._arrays import PiecedArray
from relume_torch._dtypes import dtype_of
from relume_torch._layouts import Layout, real_device
from relume_torch._tensors import dense_array, layout_of
from relume_torch._values import blank

_SCALARS = (bool, int, float, str)


@dataclass
class Member:
    """A parameter as its model names it."""

    parameter: torch.Tensor
    """What an optimizer knows it as."""

    @property
    def identity(self) -> object:
        return self.parameter

    @property
    def shape(self) -> tuple[int, ...] | None:
        return None if torch.nn.parameter.is_lazy(self.parameter) else tuple(self.parameter.shape)

    def describe(self, companion: object) -> object:
        is_dense = isinstance(companion, torch.Tensor) and companion.layout is torch.strided
        return dense_array(companion) if is_dense else companion  # type: ignore[arg-type]

    def new(self, leaf: Leaf) -> Array:
        if self.shape is None:
            return _whole(self.parameter.device, leaf)
        return PiecedArray(layout_of(self.parameter).with_shape(leaf.shape), dtype_of(leaf))


def members_of(parameter: torch.Tensor) -> Sequence[Member]:
    return (Member(parameter),)


class Companions:
    """Offers targets for saved companions, in the memory of present ones where they fit."""

    def __init__(self) -> None:
        self._in_use: set[Hashable] = set()

    def offer(self, member: Member, name: Hashable, saved: object, present: object) -> object:
        if found := self._reuse(saved, member.describe(present)):
            return found
        return self._or_scalar(
            blank(saved, member.new, real_device(member.parameter.device)), present
        )

    def offer_whole(self, saved: object, present: object, device: torch.device) -> object:
        if isinstance(present, torch.Tensor) and (
            found := self._reuse(saved, dense_array(present))
        ):
            return found
        return self._or_scalar(blank(saved, partial(_whole, device), device), present)

    @staticmethod
    def _or_scalar(target: object, present: object) -> object:
        """Stand the present value in for a plain one, so that `keep` has something to keep."""
        parts = present if type(present) is tuple else (present,)
        is_plain = target is None or (type(target) is tuple and not any(target))
        return present if is_plain and all(type(part) in _SCALARS for part in parts) else target

    def _reuse(self, saved: object, present: object) -> Array | None:
        if not isinstance(saved, Leaf) or not isinstance(present, Array) or present.abstract:
            return None
        fits = (present.shape, present.dtype) == (saved.shape, saved.dtype)
        if not fits or present.objection(saved) or present.storage in self._in_use:
            return None
        self._in_use.add(present.storage)
        return present


def _whole(device: torch.device, leaf: Leaf) -> Array:
    return PiecedArray(Layout(leaf.shape, device), dtype_of(leaf))
