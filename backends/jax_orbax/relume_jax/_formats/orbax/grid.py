"""How each array is cut into Zarr chunks, so that no chunk has two writers."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import gcd

import msgspec
import numpy as np
import tensorstore as ts

from relume.plugin import Array, Box, Leaf, Record, Team

USED_BITS = {"bool": 0b1, "int2": 0b11, "int4": 0b1111, "float4_e2m1fn": 0b1111}
"""The types that are narrower than their byte, whose spare bits TensorStore may change."""
_ELEMENTS_AT_ONCE = 16 << 20


class Grid(msgspec.Struct, array_like=True):
    """What all the writers of one array must agree on."""

    periods: tuple[int, ...]
    """For each axis, a number that divides the border of every rank's part, or 0 if it has none."""
    as_bytes: bool
    """TensorStore would not keep every bit, so it gets the bytes, on one more axis."""

    @classmethod
    def of(cls, array: Array) -> "Grid":
        """Give the grid of an array that one rank writes whole."""
        return cls((0,) * len(array.shape), _needs_bytes(array.dtype, array, array.boxes))

    def chunk_shape(self, shape: tuple[int, ...], elements: int) -> list[int]:
        """Give the largest chunk with at most so many elements, filling the last axes first."""
        chunk = []
        for size, period in zip(reversed(shape), reversed(self.periods), strict=True):
            side = max(1, min(period or size, elements))
            while period % side:
                side -= 1
            chunk.append(side)
            elements //= side
        return chunk[::-1]


def agree_on_grids(record: Record, team: Team) -> dict[str, Grid]:
    """Give the grid of each stored leaf, by name."""
    own = {leaf.name: _grid_of_share(leaf, team) for leaf in record.stored}
    if team.size == 1:
        return own
    written = {leaf.name: own[leaf.name] for leaf in record.stored if leaf.boxes}
    for (text,) in team.gather("cutting chunks", [msgspec.msgpack.encode(written)]):
        for name, grid in msgspec.msgpack.decode(text, type=dict[str, Grid]).items():
            periods = tuple(map(gcd, own[name].periods, grid.periods))
            own[name] = Grid(periods, own[name].as_bytes or grid.as_bytes)
    agreed: list[dict[str, Grid]] = team.exchange(
        "sharing chunks", own if team.rank == 0 else {}, dict[str, Grid]
    )
    return agreed[0]


def _grid_of_share(leaf: Leaf, team: Team) -> Grid:
    # Every border is where some box starts, since the boxes tile the array.
    starts = [box.offset for box in leaf.boxes] if team.size > 1 else []
    periods = tuple(gcd(*(start[axis] for start in starts)) for axis in range(len(leaf.shape)))
    return Grid(periods, _needs_bytes(leaf.dtype, leaf.array, leaf.boxes))


def _needs_bytes(dtype: np.dtype, array: Array | None, boxes: Sequence[Box]) -> bool:
    if dtype.name not in USED_BITS:
        return not hasattr(ts, dtype.name)
    parts = (part for box in boxes for part in box.split(_ELEMENTS_AT_ONCE))
    return any(array and array.get(p).view(np.uint8).max() > USED_BITS[dtype.name] for p in parts)


def chunks_touched(box: Box, chunk: Sequence[int]) -> Iterator[tuple[tuple[int, ...], Box]]:
    """Give the position of each chunk that a box with elements touches, and the part they share."""
    spans = [
        range(start // side, (start + length - 1) // side + 1)
        for start, length, side in zip(box.offset, box.shape, chunk, strict=True)
    ]
    for position in product(*spans):
        corner = tuple(index * side for index, side in zip(position, chunk, strict=True))
        shared = Box(corner, tuple(chunk)).intersect(box)
        assert shared is not None
        yield position, shared
