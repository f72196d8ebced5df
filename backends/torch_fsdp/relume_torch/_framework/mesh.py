"""DTensors. Their boxes are worked out here, because torch's own list is wrong for some."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from relume import ContractError, UnsupportedError
from relume.plugin import Box
from relume_torch._framework.destinations import device_of
from relume_torch._framework.layouts import Layout
from relume_torch._private import dtensor
from relume_torch._private.tensors import master_of


class _Split(NamedTuple):
    """How one dimension of the mesh divides an axis, and which shard is this rank's."""

    axis: int
    strides: int
    shards: int
    own_shard: int


class _Run(NamedTuple):
    """Consecutive indices of one axis that a rank holds."""

    start: int
    local_start: int
    length: int


class MeshLayout(Layout):
    """A DTensor's mesh and placements, and where each of this rank's boxes is in its local part."""

    distributed = True
    local_shape: tuple[int, ...]
    _local_boxes: Sequence[Box]

    def __init__(
        self,
        shape: Sequence[int],
        device: torch.device,
        mesh: DeviceMesh,
        placements: Sequence[Placement],
    ) -> None:
        super().__init__(shape, device)
        self._mesh, self._placements = mesh, tuple(placements)
        if (coordinate := mesh.get_coordinate()) is None:
            self.boxes, self._local_boxes, self.local_shape = (), (), (0,)
            return
        splits = []
        for placement, count, index in zip(placements, mesh.shape, coordinate, strict=True):
            if (sharding := dtensor.sharding_of(placement)) is not None:
                axis = sharding.axis % len(shape)
                splits.append(_Split(axis, sharding.strides, shards=count, own_shard=index))
            elif not placement.is_replicate():
                raise UnsupportedError(
                    f"it is a DTensor with the placement {placement!r}, so no rank has its "
                    "values; redistribute it to Replicate or Shard first"
                )
        self.boxes, self._local_boxes, self.local_shape = _boxes(self.shape, tuple(splits))

    @classmethod
    def of(cls, tensor: Any) -> MeshLayout:
        mesh, local = tensor.device_mesh, dtensor.local_part(tensor)
        device = device_of(tensor) if local.is_meta else local.device
        layout = cls(tensor.shape, device, mesh, tensor.placements)
        is_empty = not layout.boxes and not local.numel()
        fits = is_empty or tuple(local.shape) == layout.local_shape
        if not fits or dtensor.reorders(tensor):
            raise UnsupportedError(
                f"it is a DTensor of shape {layout.shape} whose local part, of shape "
                f"{tuple(local.shape)}, is not the one that {tensor.placements} implies; give "
                "from_local the true shape= and stride=, or redistribute it"
            )
        layout.local_shape = tuple(local.shape)
        return layout

    def allocate(self, dtype: torch.dtype) -> torch.Tensor:
        local = torch.empty(self.local_shape, dtype=dtype, device=self.device)
        return dtensor.assemble(local, self._mesh, self._placements, self.shape)

    def cut(self, tensor: torch.Tensor) -> Sequence[torch.Tensor]:
        local = master_of(dtensor.local_part(tensor)).detach()
        return [local[box.slices()] for box in self._local_boxes]

    def memory_of(self, tensor: torch.Tensor) -> Hashable:
        # Ties must look the same on every rank, and an empty shard has no address.
        local = master_of(dtensor.local_part(tensor))
        view = local.storage_offset(), local.stride(), local.dtype
        return id(local.untyped_storage()), *view, self.shape, self._placements

    def with_shape(self, shape: tuple[int, ...]) -> Layout:
        if shape == self.shape:
            return self
        if not shape:
            return Layout(shape, self.device)
        return MeshLayout(shape, self.device, self._mesh, [Replicate()] * self._mesh.ndim)


@lru_cache(maxsize=4096)
def _boxes(
    shape: tuple[int, ...], splits: tuple[_Split, ...]
) -> tuple[tuple[Box, ...], tuple[Box, ...], tuple[int, ...]]:
    """Give a rank's boxes in the whole and in its local tensor, and that tensor's shape."""
    held: dict[int, NDArray[Any]] = {}
    for split in splits:
        indices = held[split.axis] if split.axis in held else np.arange(shape[split.axis])
        parts = [_chunk(indices, split.strides, number) for number in range(split.strides)]
        shards = [_chunk(part, split.shards, split.own_shard) for part in parts]
        held[split.axis] = np.concatenate(shards)
    runs_by_axis = [
        _runs(held[axis]) if axis in held else [_Run(start=0, local_start=0, length=side)]
        for axis, side in enumerate(shape)
    ]
    local_shape = tuple(sum(run.length for run in runs) for runs in runs_by_axis)
    if 0 in shape:
        return (), (), local_shape
    whole, local = [], []
    for runs in product(*runs_by_axis):
        sides = tuple(run.length for run in runs)
        whole.append(Box(tuple(run.start for run in runs), sides))
        local.append(Box(tuple(run.local_start for run in runs), sides))
    return tuple(whole), tuple(local), local_shape


def _chunk(indices: NDArray[Any], count: int, number: int) -> NDArray[Any]:
    """Give one of `count` parts, as `torch.chunk` cuts them: the last may be short or empty."""
    size = (len(indices) + count - 1) // count
    return indices[number * size : (number + 1) * size]


def _runs(indices: NDArray[Any]) -> list[_Run]:
    jumps = np.flatnonzero(np.diff(indices) != 1) + 1
    edges = [0, *jumps.tolist(), len(indices)]
    return [
        _Run(start=int(indices[begin]), local_start=begin, length=end - begin)
        for begin, end in pairwise(edges)
        if end > begin
    ]


def is_unreduced(tensor: DTensor) -> bool:
    return any(placement.is_partial() for placement in tensor.placements)


def format_placements(tensor: Any) -> list[str]:
    return [repr(placement) for placement in tensor.placements]


def parse_placements(texts: Any, like: DTensor) -> list[Placement]:
    """Undo `format_placements`, for a gradient of a tensor like this one."""
    options = [Replicate(), Partial("sum"), Partial("avg"), *map(Shard, range(like.ndim))]
    known = {repr(placement): placement for placement in [*options, *like.placements]}
    if len(texts) != like.device_mesh.ndim or not all(text in known for text in texts):
        raise ContractError(f"it was saved with the placements {texts!a}; use the same mesh")
    return [known[text] for text in texts]
