"""Hands each tensor to the module for its kind: dense, sparse or composite."""

import torch

from relume.plugin import Array, Branch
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
from relume_torch._framework.tensors import dense_array, trains_as


def describe_tensor(tensor: torch.Tensor) -> Array | Branch:
    if is_composite(tensor):
        return describe_subclass(tensor)
    if tensor.layout in SPARSE_LAYOUTS:
        return describe_sparse(tensor)
    return trains_as(dense_array(tensor), tensor)


def new_tensor(saved: object, device: torch.device) -> Branch | None:
    """Give the target for a tensor that was saved as several parts, or None if this is not one."""
    if is_saved_subclass(saved):
        return new_subclass(device)
    return new_sparse(device) if is_saved_sparse(saved) else None
