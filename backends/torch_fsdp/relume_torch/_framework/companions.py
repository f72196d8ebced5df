"""Targets for slots and gradients, which are placed and sharded as their parameter is."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch

from relume import ContractError, Leaf
from relume.plugin import Array, Fields
from relume_torch._framework.arrays import PiecedArray
from relume_torch._framework.destinations import device_of, real_device
from relume_torch._framework.dtypes import dtype_of
from relume_torch._framework.layouts import Layout, has_order_of
from relume_torch._framework.members import FlatMember, Member
from relume_torch._framework.sparse import is_saved_sparse, new_sparse
from relume_torch._framework.subclasses import HEADER, is_composite, is_saved_subclass, new_subclass
from relume_torch._framework.tensors import dense_array

_SCALARS = (bool, int, float, str)


class Companions:
    """Makes the targets for one item's slots or gradients, in one restore.

    A present tensor is filled in place where it fits. This remembers which are spoken for, and
    owns the flat tensors that the members of one FSDP1 parameter fill between them.
    """

    def __init__(self) -> None:
        self._in_use: set[Hashable] = set()
        self._flat: dict[Hashable, torch.Tensor] = {}

    def offer(self, member: Member, name: Hashable, saved: object, present: object) -> object:
        """Give the target for a member's saved slot, sharded as the member is."""

        def array_for(leaf: Leaf) -> Array:
            if isinstance(member, FlatMember) and not (leaf is saved and member.fits(leaf)):
                raise ContractError(
                    f"{leaf.path} is not element by element, so FSDP1 cannot flatten it"
                )
            return self.new(member, name, leaf, leaf.shape, dtype_of(leaf), present)

        reusable = None if isinstance(member, FlatMember) else present
        parameter = member.parameter
        return self._offer(saved, reusable, array_for, device_of(parameter), parameter)

    def offer_whole(self, saved: object, present: object, device: torch.device) -> object:
        """Give the target for a saved value that every rank holds whole, such as an option."""
        return self._offer(saved, present, partial(_whole_array, device), device)

    def new(
        self,
        member: Member,
        name: Hashable,
        leaf: Leaf,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        present: object = None,
    ) -> Array:
        """Give a target in new memory. Only FSDP1's flat companions reuse `present`."""
        layout = member.layout(shape, partial(self._flat_companion, member, name, present))
        if layout.distributed and _is_per_rank(leaf):
            raise ContractError(
                f"{leaf.path} differs from rank to rank, and the target is one array across ranks; "
                "resume with the same kind of parallelism"
            )
        return PiecedArray(layout.ordered_as(leaf), dtype)

    def _offer(
        self,
        saved: object,
        present: object,
        array_for: Callable[[Leaf], Array],
        device: torch.device,
        like: torch.Tensor | None = None,
    ) -> object:
        if type(saved) is Leaf:
            return self._claim(present, saved) or array_for(saved)
        if is_saved_subclass(saved):
            return present if _is_alike(present, saved) else new_subclass(device, like)
        target = _target_like(saved, array_for, real_device(device))
        # None takes a plain saved value, but leaves `keep` nothing to keep. So the present value
        # is the target instead: `lr` is 0.1, not None, and `betas` is (0.9, 0.99), not two Nones.
        is_placeholder = target is None or (type(target) is tuple and not any(target))
        return present if is_placeholder and _is_plain(present) else target

    def _claim(self, tensor: object, leaf: Leaf) -> Array | None:
        """Take a present tensor as a leaf's target, if it fits and no other leaf has it."""
        if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided:
            return None
        if tensor.shape != leaf.shape or tensor.dtype != dtype_of(leaf) or tensor.is_meta:
            return None
        if is_composite(tensor) or not has_order_of(tensor, leaf):
            return None
        array = dense_array(tensor)
        if array.storage in self._in_use or (array.distributed and _is_per_rank(leaf)):
            return None
        self._in_use.add(array.storage)
        return array

    def _flat_companion(
        self, member: Any, name: Hashable, present: object, dtype: torch.dtype
    ) -> torch.Tensor:
        key, shape = (id(member.parameter), name), member.companion_shape
        if key in self._flat:
            return self._flat[key]
        if isinstance(present, torch.Tensor) and present.shape == shape and present.dtype == dtype:
            self._flat[key] = present
        else:
            # The padding between members is never filled.
            self._flat[key] = torch.zeros(shape, dtype=dtype, device=member.parameter.device)
        return self._flat[key]


def is_saved_tensor(saved: object) -> bool:
    """Say whether a saved dict holds the parts of one tensor."""
    return is_saved_sparse(saved) or is_saved_subclass(saved)


def _is_alike(present: Any, saved: Any) -> bool:
    """Say whether a tensor is of the subclass and the size that were saved."""
    header = saved[HEADER]
    if not is_composite(present) or present.is_meta:
        return False
    name = str(header.get("class")).rpartition(":")[2]
    return (type(present).__qualname__, tuple(present.shape)) == (name, header.get("size"))


def _is_per_rank(leaf: Leaf) -> bool:
    """Only the name of a leaf that differs by rank has more to it than the path."""
    return leaf.name != leaf.path


def _is_plain(value: object) -> bool:
    parts = value if type(value) is tuple else (value,)
    return all(type(part) in _SCALARS for part in parts)


def _target_like(saved: Any, array_for: Callable[[Leaf], Array], device: torch.device) -> object:
    """Give a target that takes all of a saved tree, with its arrays where `array_for` puts them."""
    if type(saved) is Leaf:
        return array_for(saved)
    if is_saved_sparse(saved):
        return new_sparse(device)
    if is_saved_subclass(saved):
        return new_subclass(device)
    if type(saved) is Fields:
        if saved.kind:
            # Any dtype or device will do as the target for a saved one.
            examples = {"torch:dtype": torch.float32, "torch:device": device}
            return examples.get(saved.kind)
        return {key: _target_like(part, array_for, device) for key, part in saved.items()}
    if isinstance(saved, dict):
        # A copy keeps the class of the dict.
        target = saved.copy()
        for key, part in saved.items():
            target[key] = _target_like(part, array_for, device)
        return target
    if type(saved) in (list, tuple):
        return type(saved)(_target_like(part, array_for, device) for part in saved)
    return None


def _whole_array(device: torch.device, leaf: Leaf) -> Array:
    return PiecedArray(Layout(leaf.shape, device).ordered_as(leaf), dtype_of(leaf))
