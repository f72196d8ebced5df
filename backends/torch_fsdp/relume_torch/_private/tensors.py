"""The private attributes of tensors."""

import copyreg
from typing import Any

import torch
from torch.utils import _pytree

from relume import UnsupportedError

_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def hides_its_values(tensor: torch.Tensor) -> bool:
    """Say whether a subclass keeps its values somewhere other than in the tensor's storage."""
    dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return dispatches or hasattr(tensor, "local_shards")


def has_parts(tensor: torch.Tensor) -> bool:
    """Say whether a subclass hides its values, and names the tensors that hold them."""
    return hasattr(type(tensor), "__tensor_flatten__") and hides_its_values(tensor)


def flatten(tensor: Any) -> tuple[dict[str, Any], Any]:
    """Give a subclass's inner tensors by name, and the context that puts them together."""
    try:
        names, context = tensor.__tensor_flatten__()
    except NotImplementedError as error:
        raise UnsupportedError(
            f"it is a {type(tensor).__name__}, which does not implement __tensor_flatten__; "
            "convert it to a plain tensor"
        ) from error
    return {name: getattr(tensor, name) for name in names}, context


def unflatten(
    kind: Any, parts: dict[str, Any], context: Any, size: Any, stride: Any
) -> torch.Tensor:
    made: torch.Tensor = kind.__tensor_unflatten__(dict(parts), context, size, stride)
    return made


def bare_subclass(
    kind: Any, size: Any, stride: Any, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """Make a subclass with no attributes, as `torch.load` does before it sets them."""
    make = torch.Tensor._make_wrapper_subclass
    made: torch.Tensor = make(kind, size, stride, dtype=dtype, device=device)
    return made


def master_name(tensor: torch.Tensor) -> str | None:
    """Name the part that has a tensor's true values, if the subclass only casts them for FSDP2.

    Such a subclass, as for a float8 all-gather, can be made from that one part. Any other that it
    has is a cache.
    """
    if not hasattr(type(tensor), "fsdp_pre_all_gather") or not has_parts(tensor):
        return None
    parts, context = flatten(tensor)
    name, first = next(iter(parts.items()))
    if (first.shape, first.dtype) != (tensor.shape, tensor.dtype) or hides_its_values(first):
        return None
    try:
        unflatten(type(tensor), {name: first}, context, tensor.shape, tensor.stride())
    except KeyError:
        return None
    return name


def master_of(tensor: torch.Tensor) -> torch.Tensor:
    """Give the part that `master_name` names, or else the tensor itself."""
    name = master_name(tensor)
    return tensor if name is None else getattr(tensor, name)


def with_master(template: torch.Tensor, values: torch.Tensor) -> Any:
    """Undo `master_of`, for a tensor like the template."""
    if (name := master_name(template)) is None:
        return values
    _, context = flatten(template)
    return unflatten(type(template), {name: values}, context, values.shape, values.stride())


def drop_caches(tensor: torch.Tensor) -> None:
    """Have a subclass forget what it worked out from the old values of its master."""
    if (master := master_of(tensor)) is not tensor:
        vars(tensor).update(vars(with_master(tensor, master)))


def _as_class_of(values: torch.Tensor, template: torch.Tensor) -> torch.Tensor:
    """Give the values as the template's class. `as_subclass` would give a view of them."""
    if type(values) is type(template):
        return values.requires_grad_(template.requires_grad)
    return torch.Tensor._make_subclass(type(template), values, template.requires_grad)


def can_swap(tensor: Any) -> bool:
    """Say whether nothing holds a tensor but Python and its own gradient accumulator."""
    allowed_holders = 2 if tensor.requires_grad else 1
    return bool(tensor._use_count() <= allowed_holders)


def gradient_dtype(leaf: torch.Tensor) -> torch.dtype | None:
    """Give the dtype that a leaf's gradient must have, or None if any will do."""
    # Before torch 2.10 it is always the leaf's own.
    return getattr(leaf, "grad_dtype", leaf.dtype)


def swap_in(tensor: Any, values: torch.Tensor) -> None:
    """Give a tensor other values, on any device, while it stays the same object.

    `swap_tensors` would drop its hooks, and refuses the weak references that an RNN holds.
    """
    hooks = {name: getattr(tensor, name) for name in _TENSOR_HOOKS}
    grad_dtype = gradient_dtype(tensor) if tensor.is_leaf else tensor.dtype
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


def write_count(tensor: torch.Tensor) -> int:
    """It misses a write through `.data`."""
    return tensor._version


def tree_leaves(tree: object) -> list[Any]:
    return _pytree.tree_leaves(tree)


def uncoalesced_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return tensor._indices(), tensor._values()
