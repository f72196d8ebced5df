"""Rectangular parts of arrays: the unit in which data moves."""

from collections.abc import Iterator
from math import prod
from operator import add, sub
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]


class Box(NamedTuple):
    """A part of an array, in the coordinates of the whole."""

    offset: Shape
    """The index of its first element."""
    shape: Shape
    """Its length on each axis."""

    @classmethod
    def whole(cls, shape: Shape) -> "Box":
        """Give the box that covers an array of this shape."""
        return cls((0,) * len(shape), shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return prod(self.shape)

    def slices(self, within: "Box | None" = None) -> tuple[Any, ...]:
        """Give the index that views this box in the whole array, or in an array of `within`."""
        origin = within.offset if within else (0,) * len(self.shape)
        axes = zip(self.offset, self.shape, origin, strict=True)
        # The ellipsis keeps a 0-d result a view.
        return (*(slice(start - zero, start - zero + size) for start, size, zero in axes), ...)

    def intersect(self, other: "Box") -> "Box | None":
        """Give the part that both boxes cover, or None."""
        offset = tuple(map(max, self.offset, other.offset))
        stop = map(min, map(add, self.offset, self.shape), map(add, other.offset, other.shape))
        shape = tuple(map(sub, stop, offset))
        return Box(offset, shape) if all(size > 0 for size in shape) else None

    def span(self, start: int, stop: int) -> Iterator["Box"]:
        """Give the boxes that hold elements `start` to `stop` of this one, in C order."""
        if start >= stop:
            return
        if stop - start == self.size:
            yield self
            return
        row = Box(self.offset[1:], self.shape[1:])
        while start < stop:
            index, skipped = divmod(start, row.size)
            top = self.offset[0] + index
            if not skipped and (rows := (stop - start) // row.size):
                yield Box((top, *row.offset), (rows, *row.shape))
                start += rows * row.size
            else:
                taken = min(stop - start, row.size - skipped)
                for part in row.span(skipped, skipped + taken):
                    yield Box((top, *part.offset), (1, *part.shape))
                start += taken

    def split(self, elements: int) -> Iterator["Box"]:
        """Cut this box, in C order, into boxes of at most so many elements."""
        row = max(1, prod(self.shape[1:]))
        step = elements // row * row or elements
        for start in range(0, self.size, step):
            yield from self.span(start, min(start + step, self.size))


def scramble(numbers: NDArray[Any], axis: int) -> NDArray[np.uint64]:
    """Map coordinates on an axis to fixed pseudo-random numbers, by SplitMix64."""
    mixed = (numbers.astype(np.uint64) + np.uint64((axis << 48) + 1)) * np.uint64(
        0x9E3779B97F4A7C15
    )
    mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(mixed ^ mixed >> np.uint64(31))


def tiles(shape: Shape, offsets: NDArray[np.int64], shapes: NDArray[np.int64]) -> bool:
    """Say whether boxes, one to a row, cover an array with no hole and no overlap."""
    if (offsets < 0).any() or (shapes < 0).any() or (offsets + shapes > shape).any():
        return False
    # Volume adds up over a tiling however the axes are stretched. Under a random stretch nothing
    # else adds up, which makes this linear where comparing pairs of boxes is quadratic.
    starts = np.vstack([np.zeros((1, len(shape)), np.int64), offsets])
    stops = np.vstack([np.array([shape], np.int64), offsets + shapes])
    volumes = np.ones(len(starts), np.uint64)
    for axis in range(len(shape)):
        volumes *= scramble(stops[:, axis], axis) - scramble(starts[:, axis], axis)
    return bool(volumes[0] == volumes[1:].sum())
