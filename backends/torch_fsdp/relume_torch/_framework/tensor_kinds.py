"""Hands each tensor to the module for its kind: dense, sparse or composite."""

import torch

from relume.plugin import Array, Branch, Scope
from relume_torch._framework.settings import with_attributes_compared
from relume_torch._framework.sparse import (
    SPARSE_LAYOUTS,
    describe_sparse,
    is_saved_sparse,
    new_sparse,
)
from relume_torch._framework.subclasses import (
    describe_subclass,
    is_composite,
    is_saved_subclass,
    new_subclass,
)
from relume_torch._framework.tensors import ORDINARY, dense_array, trains_as
from relume_torch._private.tensors import hides_its_values


def describe_tensor(tensor: torch.Tensor) -> Array | Branch:
    is_subclass = type(tensor) not in ORDINARY
    if is_subclass and is_composite(tensor):
        return describe_subclass(tensor)
    if tensor.layout in SPARSE_LAYOUTS:
        return describe_sparse(tensor)
    array = trains_as(dense_array(tensor), tensor)
    if not is_subclass or not (names := _attributes_with_values(tensor)):
        return with_attributes_compared(array, tensor) if tensor.__dict__ else array

    def content(scope: Scope) -> Array:
        scope.warn(
            f"this {type(tensor).__name__} is taken without its attributes {names}; give the "
            "model that owns it, or hold them elsewhere"
        )
        return array

    return Branch(content, lambda restored: restored)


def _attributes_with_values(tensor: torch.Tensor) -> list[str]:
    """Name what a subclass keeps beside its values, as a quantised weight keeps its scales."""
    if hides_its_values(tensor):
        return []
    return [
        name
        for name, held in vars(tensor).items()
        if type(held) in (int, float)
        or any(map(torch.is_tensor, (held, *getattr(held, "__dict__", {}).values())))
    ]


def new_tensor(saved: object, device: torch.device) -> Branch | None:
    """Give the target for a tensor that was saved as several parts, or None if this is not one."""
    if is_saved_subclass(saved):
        return new_subclass(device)
    return new_sparse(device) if is_saved_sparse(saved) else None
