"""Describes dense tensors, and refuses the kinds that cannot be captured."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from relume import Leaf, UnsupportedError
from relume.plugin import Array
from relume_torch._framework.arrays import PiecedArray, ReadsAnother, local_array
from relume_torch._framework.classes import is_instance
from relume_torch._framework.destinations import device_of
from relume_torch._framework.dtypes import AS_NUMPY
from relume_torch._framework.layouts import Layout
from relume_torch._private import dtensor
from relume_torch._private.tensors import (
    can_swap,
    drop_caches,
    hides_its_values,
    master_of,
    swap_in,
    with_master,
)

ORDINARY = (torch.Tensor, nn.Parameter)
_TRAINABLE = {dtype for dtype in AS_NUMPY if dtype.is_floating_point or dtype.is_complex}


def is_dtensor(tensor: torch.Tensor) -> bool:
    if type(tensor) in ORDINARY:
        return False
    return is_instance(tensor, "torch.distributed.tensor", "DTensor")


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return dtensor.local_part(tensor) if is_dtensor(tensor) else tensor


def layout_of(tensor: torch.Tensor) -> Layout:
    if is_dtensor(tensor):
        # Importing DTensor is slow, so only a program that has done so pays for it.
        from relume_torch._framework.mesh import MeshLayout

        return MeshLayout.of(tensor)
    return Layout(tensor.shape, device_of(tensor), tensor)


def trains_as(array: Array, tensor: torch.Tensor, *, is_buffer: bool = False) -> Array:
    """Give an array the role and the trainability of the tensor that it stands for."""
    if is_buffer:
        array.role, array.trainable = "buffer", False
    elif type(tensor) is not torch.Tensor and isinstance(tensor, nn.Parameter):
        array.role, array.trainable = "parameter", tensor.requires_grad
    elif tensor.requires_grad and tensor.is_leaf:
        # Any other tensor is left undecided, not frozen: `weight.detach()` may be in training.
        array.trainable = True
    if array.trainable is not None and not is_buffer and tensor.dtype in _TRAINABLE:
        array.set_trainable = partial(setattr, tensor, "requires_grad")
    return array


def dense_array(tensor: torch.Tensor) -> Array:
    """Describe a strided tensor or a DTensor, or raise `UnsupportedError`."""
    local = tensor
    if type(tensor) not in ORDINARY:
        if nn.parameter.is_lazy(tensor):
            return lazy_array(tensor, (0,))
        local = master_of(local_part(tensor))
        if hides_its_values(local):
            raise UnsupportedError(
                f"it is a {type(local).__name__}, a tensor subclass whose values relume cannot "
                "capture; give the model that owns it, or convert it to a plain tensor"
            )
    if local.dtype not in AS_NUMPY:
        raise UnsupportedError("it is a quantised tensor; save its dequantize() or its int_repr()")
    if local.layout is not torch.strided or local.is_nested:
        raise UnsupportedError("it is a nested or opaque tensor; save it as dense tensors")
    if not local.numel() and _is_placeholder(local):
        raise UnsupportedError(
            "it is an empty placeholder whose values are held elsewhere, as under DeepSpeed "
            "ZeRO-3; call relume where the parameters are gathered, or use that library's own save"
        )
    if local.is_meta:
        return _MetaArray(tensor)
    if not local.is_contiguous() and _overlaps_itself(local):
        if local is not tensor:
            raise UnsupportedError("it is an expanded DTensor; make it contiguous")
        # An expanded tensor cannot hold arbitrary values, so it is given memory of its own.
        return CopiedArray(local_array(tensor), partial(_repoint, tensor))
    if local is not tensor:
        array = PiecedArray(layout_of(tensor), tensor.dtype, tensor, install=_drop_caches)
        array.storage = array.storage or local_array(local).storage
        return array
    return local_array(tensor)


def _is_placeholder(tensor: torch.Tensor) -> bool:
    """Say whether an empty tensor is a parameter that carries the values or shape of another."""
    if not isinstance(tensor, nn.Parameter):
        return False
    attributes = vars(tensor).values()
    return any(isinstance(held, torch.Tensor | torch.Size) and held.numel() for held in attributes)


def lazy_array(tensor: Any, shape: tuple[int, ...]) -> Array:
    """Describe an uninitialised parameter or buffer, which takes the shape that it is given."""

    def install(values: torch.Tensor) -> object:
        tensor.materialize((0,), device=values.device)
        return _repoint(tensor, values)

    array = PiecedArray(Layout(shape, device_of(tensor)), tensor.dtype, install=install)
    array.value, array.storage, array.abstract = tensor, id(tensor), True
    return array


def resized_array(tensor: torch.Tensor, shape: tuple[int, ...]) -> Array:
    """Describe a buffer that takes another shape, as the same object."""
    array = PiecedArray(
        Layout(shape, tensor.device), tensor.dtype, install=partial(_repoint, tensor)
    )
    array.value, array.storage = tensor, id(tensor)
    return array


class _MetaArray(PiecedArray):
    """A tensor on the meta device. At `finish` it gains its values and stays the same object.

    So ties and optimizers still refer to it.
    """

    abstract = True

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(layout_of(tensor), tensor.dtype, install=self._swap_in)
        self.value, self.storage = tensor, id(tensor)

    def objection(self, leaf: Leaf) -> str | None:
        if not can_swap(self.value):
            return (
                "it is on the meta device, and a view or a graph holds it there; drop "
                "those, or give it memory with to_empty()"
            )
        return super().objection(leaf)

    def _swap_in(self, values: torch.Tensor) -> object:
        tensor = self.value
        local = with_master(local_part(tensor), local_part(values))
        if local is not local_part(values):
            if is_dtensor(tensor):
                values = dtensor.assemble(local, tensor.device_mesh, tensor.placements, self.shape)
            else:
                values = local
                vars(tensor).update(vars(local))
        swap_in(tensor, values)
        return tensor


class CopiedArray(ReadsAnother, PiecedArray):
    """A tensor that is read where it is, but restored into new memory."""

    def __init__(
        self, present: Array, install: Callable[[torch.Tensor], object] | None = None
    ) -> None:
        tensor = present.value
        super().__init__(layout_of(tensor), tensor.dtype, install=install)
        self._read_from(present)
        self.value, self.abstract = tensor, present.abstract
        self.notes = present.notes
        self.storage = id(tensor) if install else None


def _drop_caches(tensor: torch.Tensor) -> torch.Tensor:
    drop_caches(local_part(tensor))
    return tensor


def _repoint(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    tensor.data = values
    return tensor


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    """Say whether two elements may share memory: a stride lands within the smaller axes' reach."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False
