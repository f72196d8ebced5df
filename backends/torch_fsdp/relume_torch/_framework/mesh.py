"""DTensors. Their boxes are worked out here, because torch's own list is wrong for some."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import pairwise, product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from relume import ContractError, UnsupportedError
from relume.plugin import Box
from relume_torch._framework.layouts import Layout
from relume_torch._private import dtensor

Split = tuple[int, int, int, int]
"""An axis, the number of strides that it has already, a number of shards, and this one's index."""


class MeshLayout(Layout):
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
                splits.append((sharding[0] % len(shape), sharding[1], count, index))
            elif not placement.is_replicate():
                raise UnsupportedError(
                    f"it is a DTensor with the placement {placement!r}, so no rank has its "
                    "values; redistribute it to Replicate or Shard first"
                )
        self.boxes, self._local_boxes, self.local_shape = _boxes(self.shape, tuple(splits))

    @classmethod
    def of(cls, tensor: Any) -> MeshLayout:
        mesh, local = tensor.device_mesh, dtensor.local_part(tensor)
        device = torch.device(mesh.device_type) if local.is_meta else local.device
        layout = cls(tensor.shape, device, mesh, tensor.placements)
        is_empty = not layout.boxes and not local.numel()
        if not (is_empty or tuple(local.shape) == layout.local_shape) or dtensor.reorders(tensor):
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
        local = dtensor.local_part(tensor).detach()
        return [local[box.slices()] for box in self._local_boxes]

    def memory_of(self, tensor: torch.Tensor) -> Hashable:
        # Ties must look the same on every rank, and an empty shard has no address.
        local = dtensor.local_part(tensor)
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
    shape: tuple[int, ...], splits: tuple[Split, ...]
) -> tuple[tuple[Box, ...], tuple[Box, ...], tuple[int, ...]]:
    """Give a rank's boxes in the whole and in its local tensor, and that tensor's shape."""
    held: dict[int, NDArray[Any]] = {}
    for axis, strides, count, index in splits:
        indices = held[axis] if axis in held else np.arange(shape[axis])
        stretches = [_chunk(indices, strides, number) for number in range(strides)]
        held[axis] = np.concatenate([_chunk(stretch, count, index) for stretch in stretches])
    runs = [_runs(held[axis]) if axis in held else [(0, 0, n)] for axis, n in enumerate(shape)]
    whole, local = [], []
    for combination in product(*runs) if 0 not in shape else ():
        starts, places, sizes = zip(*combination, strict=True) if shape else ((), (), ())
        whole.append(Box(starts, sizes))
        local.append(Box(places, sizes))
    return tuple(whole), tuple(local), tuple(sum(size for *_, size in axis) for axis in runs)


def _chunk(indices: NDArray[Any], count: int, number: int) -> NDArray[Any]:
    size = -(-len(indices) // count)
    return indices[number * size : (number + 1) * size]


def _runs(indices: NDArray[Any]) -> list[tuple[int, int, int]]:
    """Give the first index, the position and the length of each run of consecutive indices."""
    edges = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1).tolist(), len(indices)]
    return [(int(indices[a]), a, b - a) for a, b in pairwise(edges) if b > a]


def is_unreduced(tensor: DTensor) -> bool:
    return any(placement.is_partial() for placement in tensor.placements)


def spell_placements(tensor: Any) -> list[str]:
    return [repr(placement) for placement in tensor.placements]


def parse_placements(texts: Any, like: DTensor) -> list[Placement]:
    """Give the placements that were spelt so, for a gradient of a tensor like this one."""
    options = [Replicate(), Partial("sum"), Partial("avg"), *map(Shard, range(like.ndim))]
    known = {repr(placement): placement for placement in [*options, *like.placements]}
    if len(texts) != like.device_mesh.ndim or not all(text in known for text in texts):
        raise ContractError(f"it was saved with the placements {texts!a}; use the same mesh")
    return [known[text] for text in texts]
