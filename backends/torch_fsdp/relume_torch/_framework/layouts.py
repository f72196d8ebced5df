"""Where a tensor's values are: on which device, and which boxes of the whole this process holds."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch

from relume.plugin import Box


def real_device(device: torch.device) -> torch.device:
    """Give the device on which a tensor of this device gets its values."""
    if device.type == "meta":
        device = torch.get_default_device()
    return torch.device("cpu") if device.type == "meta" else device


class Layout:
    """The shape and the device of a tensor, and the boxes of it that this process holds.

    This class is a whole tensor on one device, and subclasses are sharded ones. `template` lends
    its strides to new tensors. A layout does not change once it is in use.
    """

    distributed = False

    def __init__(
        self, shape: Sequence[int], device: torch.device, template: torch.Tensor | None = None
    ) -> None:
        self.shape, self.device, self._template = tuple(shape), real_device(device), template
        self.boxes: Sequence[Box] = (Box.whole(self.shape),)

    def allocate(self, dtype: torch.dtype) -> torch.Tensor:
        if self._template is None or self._template.is_contiguous():
            return torch.empty(self.shape, dtype=dtype, device=self.device)
        return torch.empty_like(self._template, dtype=dtype, device=self.device)

    def cut(self, tensor: torch.Tensor) -> Sequence[torch.Tensor]:
        """Give a plain view of the tensor for each of `boxes`."""
        return (tensor,)

    def memory_of(self, tensor: torch.Tensor) -> Hashable | None:
        """Give what is equal for tensors of this layout that are tied, if any can be."""
        return None

    def with_shape(self, shape: tuple[int, ...]) -> Layout:
        """Give the layout for a companion of another shape, such as a factored moment."""
        return self if shape == self.shape else Layout(shape, self.device)
