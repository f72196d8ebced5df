"""The private attributes of tensors."""

import copyreg
from typing import Any

import torch

_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def hides_its_values(tensor: torch.Tensor) -> bool:
    """Say whether a subclass keeps its values somewhere other than in the tensor's storage."""
    dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return dispatches or hasattr(tensor, "local_shards")


def _as_class_of(values: torch.Tensor, template: torch.Tensor) -> torch.Tensor:
    """Give the values as the template's class. `as_subclass` would give a view of them."""
    if type(values) is type(template):
        return values.requires_grad_(template.requires_grad)
    return torch.Tensor._make_subclass(type(template), values, template.requires_grad)


def can_swap(tensor: Any) -> bool:
    """Say whether nothing holds a tensor but Python and its own gradient accumulator."""
    allowed_holders = 2 if tensor.requires_grad else 1
    return bool(tensor._use_count() <= allowed_holders)


def swap_in(tensor: Any, values: torch.Tensor) -> None:
    """Give a tensor other values, on any device, while it stays the same object.

    `swap_tensors` would drop its hooks, and refuses the weak references that an RNN holds.
    """
    hooks = {name: getattr(tensor, name) for name in _TENSOR_HOOKS}
    grad_dtype = tensor.grad_dtype if tensor.is_leaf else tensor.dtype
    values = _as_class_of(values, tensor)
    for slot in copyreg._slotnames(type(tensor)):  # type: ignore[attr-defined]
        if hasattr(values, slot):
            setattr(tensor, slot, getattr(values, slot))
    torch._C._swap_tensor_impl(tensor, values)
    if grad_dtype != tensor.dtype:
        tensor.grad_dtype = grad_dtype
    for name, registered in hooks.items():
        if registered is not None:
            setattr(tensor, name, registered)


def uncoalesced_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return tensor._indices(), tensor._values()
