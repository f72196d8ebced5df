"""Targets for slots and gradients, which are placed and sharded as their parameter is."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch

from relume import ContractError, Leaf
from relume.plugin import Array
from relume_torch._framework.arrays import PiecedArray
from relume_torch._framework.dtypes import dtype_of
from relume_torch._framework.layouts import Layout, real_device
from relume_torch._framework.members import FlatMember, Member
from relume_torch._framework.tensors import dense_array
from relume_torch._framework.values import blank

_SCALARS = (bool, int, float, str)


class Companions:
    """Offers a target for each saved companion, in a present one's memory where that fits."""

    def __init__(self) -> None:
        self._in_use: set[Hashable] = set()
        self._flat: dict[Hashable, torch.Tensor] = {}

    def offer(self, member: Member, name: Hashable, saved: object, present: object) -> object:
        def array_for(leaf: Leaf) -> Array:
            if isinstance(member, FlatMember) and not (leaf is saved and member.fits(leaf)):
                raise ContractError(
                    f"{leaf.path} is not element by element, so FSDP1 cannot flatten it"
                )
            return self.new(member, name, leaf, leaf.shape, dtype_of(leaf), present)

        reusable = None if isinstance(member, FlatMember) else present
        return self._offer(saved, reusable, array_for, member.parameter.device)

    def offer_whole(self, saved: object, present: object, device: torch.device) -> object:
        return self._offer(saved, present, partial(whole_array, device), device)

    def new(
        self,
        member: Member,
        name: Hashable,
        leaf: Leaf,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        present: object = None,
    ) -> Array:
        layout = member.layout(shape, partial(self._flat_companion, member, name, present))
        if layout.distributed and leaf.name != leaf.path:
            raise ContractError(
                f"{leaf.path} differs from rank to rank, and the target is one array across ranks; "
                "resume with the same kind of parallelism"
            )
        return PiecedArray(layout, dtype)

    def _offer(
        self, saved: object, present: object, array_for: Callable[[Leaf], Array], on: torch.device
    ) -> object:
        if type(saved) is Leaf:
            return self._reuse(present, saved) or array_for(saved)
        target = blank(saved, array_for, real_device(on))
        # The present value stands in for a plain one, so that `keep` has something to keep.
        parts = present if type(present) is tuple else (present,)
        is_plain = target is None or (type(target) is tuple and not any(target))
        return present if is_plain and all(type(part) in _SCALARS for part in parts) else target

    def _reuse(self, tensor: object, leaf: Leaf) -> Array | None:
        if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided:
            return None
        if tensor.shape != leaf.shape or tensor.dtype != dtype_of(leaf) or tensor.is_meta:
            return None
        array = dense_array(tensor)
        if array.storage in self._in_use or (array.distributed and leaf.name != leaf.path):
            return None
        self._in_use.add(array.storage)
        return array

    def _flat_companion(
        self, member: Any, name: Hashable, present: object, dtype: torch.dtype
    ) -> torch.Tensor:
        key, shape = (id(member.parameter), name), member.companion_shape
        if key not in self._flat:
            if isinstance(present, torch.Tensor) and (present.shape, present.dtype) == (
                shape,
                dtype,
            ):
                self._flat[key] = present
            else:
                # The padding between members is never filled.
                self._flat[key] = torch.zeros(shape, dtype=dtype, device=member.parameter.device)
        return self._flat[key]


def whole_array(device: torch.device, leaf: Leaf) -> Array:
    return PiecedArray(Layout(leaf.shape, device), dtype_of(leaf))
