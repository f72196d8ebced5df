"""The private attributes of DTensor, which is not imported until one is met."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch


def local_part(tensor: Any) -> torch.Tensor:
    """Give a DTensor's own local tensor. `to_local` gives a view that autograd knows of."""
    local = tensor._local_tensor
    return local.wait() if hasattr(local, "trigger_wait") else local  # type: ignore[no-any-return]


class Sharding(NamedTuple):
    """How one placement divides a tensor."""

    axis: int
    strides: int
    """Into how many parts the axis is cut first. Each of them is then divided among the ranks."""


def sharding_of(placement: Any) -> Sharding | None:
    """Give None for a placement that does not shard."""
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    if isinstance(placement, _StridedShard):
        return Sharding(placement.dim, int(placement.split_factor))
    return Sharding(placement.dim, 1) if type(placement) is Shard else None


def reorders(tensor: Any) -> bool:
    """Say whether a DTensor's mesh dimensions shard it in another order than left to right."""
    spec = tensor._spec
    # Before torch 2.10 there is no other order.
    order = getattr(spec, "shard_order", None)
    return bool(order) and not spec.is_default_device_order(order)


def assemble(
    local: Any, mesh: Any, placements: Sequence[Any], shape: Sequence[int]
) -> torch.Tensor:
    """Make a DTensor. `from_local` would move an offloaded part to the mesh's device."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    strides = tuple(prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))
    meta = TensorMeta(torch.Size(shape), strides, local.dtype)
    return DTensor(local, DTensorSpec(mesh, tuple(placements), meta), requires_grad=False)
