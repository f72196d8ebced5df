"""Where a tensor's values are: on which device, and which boxes of the whole this process holds."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch

from relume.plugin import Box, Leaf
from relume_torch._framework.destinations import real_device
from relume_torch._private.tensors import master_of


def memory_order(tensor: torch.Tensor) -> list[int]:
    """List the axes from the largest stride to the smallest."""
    axes = range(tensor.ndim)
    if tensor.is_contiguous() or 0 in tensor.stride():
        return list(axes)
    return sorted(axes, key=tensor.stride, reverse=True)


def _saved_order(leaf: Leaf) -> list[int] | None:
    order = (leaf.notes or {}).get("order") if leaf.framework == "torch" else None
    is_sound = isinstance(order, list) and all(type(axis) is int for axis in order)
    return order if order and is_sound and sorted(order) == [*range(len(leaf.shape))] else None


def has_order_of(tensor: torch.Tensor, leaf: Leaf) -> bool:
    """Say whether a tensor lies in memory as the leaf did, as far as that is known."""
    return not leaf.notes or _saved_order(leaf) in (None, memory_order(tensor))


class Layout:
    """The shape and the device of a tensor, and the boxes of it that this process holds.

    This class is a whole tensor on one device, and subclasses are sharded ones. `template` lends
    its memory order to new tensors. A layout does not change once it is in use.
    """

    distributed = False

    def __init__(
        self, shape: Sequence[int], device: torch.device, template: torch.Tensor | None = None
    ) -> None:
        self.shape, self.device = tuple(shape), real_device(device)
        self.boxes: Sequence[Box] = (Box.whole(self.shape),)
        is_row_major = template is None or template.is_contiguous()
        self._order = None if template is None or is_row_major else memory_order(template)

    def ordered_as(self, leaf: Leaf) -> Layout:
        """Give the layout with the leaf's memory order, on which the rounding of products depends.

        A sharded layout has its own order.
        """
        order = _saved_order(leaf)
        if order is None or type(self) is not Layout or leaf.shape != self.shape:
            return self
        ordered = Layout(self.shape, self.device)
        ordered._order = order
        return ordered

    def allocate(self, dtype: torch.dtype) -> torch.Tensor:
        if self._order is not None:
            return torch.empty_permuted(self.shape, self._order, dtype=dtype, device=self.device)
        return torch.empty(self.shape, dtype=dtype, device=self.device)

    def cut(self, tensor: torch.Tensor) -> Sequence[torch.Tensor]:
        """Give a plain view of the tensor for each of `boxes`."""
        return (master_of(tensor),)

    def memory_of(self, tensor: torch.Tensor) -> Hashable | None:
        """Give what is equal for tensors of this layout that are tied, if any can be."""
        return None

    def with_shape(self, shape: tuple[int, ...]) -> Layout:
        """Give the layout for a companion of another shape, such as a factored moment."""
        return self if shape == self.shape else Layout(shape, self.device)
