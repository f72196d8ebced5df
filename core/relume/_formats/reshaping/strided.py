"""The view behind both slicing and reshaping."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, islice, pairwise, product
from math import prod
from operator import mul
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relume._data.boxes import Box, Shape
from relume._data.leaf import Leaf
from relume._formats.reshaping.views import Gather, View, cast_into, cost, request_cost

_MOST_RUNS = 4096

_Pieces = list[tuple[slice, Box]]
"""Boxes of a group's inner axes, each with its place in the row that they make together."""


class Axes(NamedTuple):
    """Some neighbouring axes of a view, which step through some of its inner view's, flattened.

    On an axis of 10, `[2:8:3]` is `Axes((10,), 2, (2,), (3,))` and `[4]` is
    `Axes((10,), 4, (), ())`. Reshaping it to (2, 5) is `Axes((10,), 0, (2, 5), (5, 1))`.
    """

    inner: Shape
    start: int
    shape: Shape
    strides: Shape

    @property
    def extent(self) -> int:
        """The number of elements from its first to its last."""
        return sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)) + 1

    def part(self, offset: Shape, shape: Shape) -> "Axes":
        """Give a part of it, with each axis that runs backwards turned round."""
        axes = zip(offset, shape, self.strides, strict=True)
        start = self.start + sum(min(at * step, (at + n - 1) * step) for at, n, step in axes)
        return Axes(self.inner, start, shape, tuple(map(abs, self.strides)))

    def runs(self) -> tuple[int, int]:
        """Give the number of its stretches that have no gap, and their length."""
        length = 1
        for size, step in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if size > 1 and step != length:
                break
            length *= size
        return prod(self.shape) // length, length

    def exactly(self) -> _Pieces:
        count, length = self.runs()
        firsts = np.unravel_index(np.arange(count) * length, self.shape or (1,))
        starts = self.start + sum(map(mul, firsts, self.strides or (0,)))
        return self._pieces(np.asarray(starts).tolist(), length)

    def with_gaps(self) -> _Pieces:
        return self._pieces([self.start], self.extent)

    def _pieces(self, starts: Sequence[int], length: int) -> _Pieces:
        whole = Box.whole(self.inner)
        boxes = [box for start in starts for box in whole.span(start, start + length)]
        ends = accumulate((box.size for box in boxes), initial=0)
        return [(slice(*place), box) for place, box in zip(pairwise(ends), boxes, strict=True)]


class Strided(View):
    """Another view, sliced or reshaped.

    A box of it is a set of unbroken runs in the inner view. They are read one by one where that
    spares reading, and otherwise together with the gaps between them.
    """

    def __init__(self, inner: View, groups: Sequence[Axes]) -> None:
        self.shape = tuple(size for group in groups for size in group.shape)
        self.dtype, self._inner, self._groups = inner.dtype, inner, groups
        strides = [step for group in groups for step in group.strides]
        self._forwards: tuple[Any, ...] = (
            *(slice(None, None, -1 if step < 0 else 1) for step in strides),
            ...,
        )

    def needs(self, box: Box) -> Iterator[tuple[Leaf, Box]]:
        for _, inside in _combine([group.with_gaps() for group in self._groups_of(box)]):
            yield from self._inner.needs(inside)

    def read(self, box: Box, out: NDArray[Any], gather: Gather) -> None:
        groups, forwards = self._groups_of(box), out[self._forwards]
        exact = self._exact_pieces(box, groups)
        sizes = [group.extent if exact is None else prod(group.shape) for group in groups]
        # A value in a gap need not fit the target's dtype, so those are dropped before the cast.
        dtype = out.dtype if self.dtype is None else self.dtype
        if exact is not None and _can_flatten(forwards, groups):
            self._read_pieces(exact, forwards.reshape(sizes), gather)
        elif prod(sizes) * dtype.itemsize > gather.room // 2:
            for half in self.halves(box):
                self.read(half, out[half.slices(box)], gather)
        else:
            scratch = np.empty(sizes, dtype)
            inner = gather.beside(scratch)
            if exact is None:
                self._read_pieces([group.with_gaps() for group in groups], scratch, inner)
                values = _without_gaps(scratch, groups)
            else:
                self._read_pieces(exact, scratch, inner)
                values = scratch.reshape(box.shape)
            inner.send()
            cast_into(forwards, values, "its Source")

    def _groups_of(self, box: Box) -> list[Axes]:
        places = pairwise(accumulate((len(group.shape) for group in self._groups), initial=0))
        return [
            group.part(box.offset[start:stop], box.shape[start:stop])
            for group, (start, stop) in zip(self._groups, places, strict=True)
        ]

    def _exact_pieces(self, box: Box, groups: Sequence[Axes]) -> list[_Pieces] | None:
        """Give the pieces of the runs, or None if it is cheaper to read the gaps too."""
        count = prod(group.runs()[0] for group in groups)
        if count > _MOST_RUNS:
            return None
        if count == 1:
            return [group.with_gaps() for group in groups]
        limit = cost(needs := [*self.needs(box)])
        if count * min(request_cost(leaf) for leaf, _ in needs) > limit:
            return None
        pieces = [group.exactly() for group in groups]
        costs = accumulate(cost(self._inner.needs(inside)) for _, inside in _combine(pieces))
        return None if any(total > limit for total in costs) else pieces

    def _read_pieces(self, pieces: list[_Pieces], flat: NDArray[Any], gather: Gather) -> None:
        """Fill an array that has one axis for each group. Splitting an axis never copies."""
        for places, inside in _combine(pieces):
            self._inner.read(inside, flat[places].reshape(inside.shape), gather)


def _combine(pieces: Sequence[_Pieces]) -> Iterator[tuple[tuple[Any, ...], Box]]:
    """Give each way to take one piece from every group."""
    for chosen in product(*pieces):
        offset = tuple(start for _, box in chosen for start in box.offset)
        shape = tuple(size for _, box in chosen for size in box.shape)
        yield (*(place for place, _ in chosen), ...), Box(offset, shape)


def _can_flatten(array: NDArray[Any], groups: Sequence[Axes]) -> bool:
    """Say whether the axes of each group can be made one without a copy."""
    axes = zip(array.shape, array.strides, strict=True)
    for group in groups:
        long = [(size, step) for size, step in islice(axes, len(group.shape)) if size > 1]
        if any(outer != size * step for (_, outer), (size, step) in pairwise(long)):
            return False
    return True


def _without_gaps(flat: NDArray[Any], groups: Sequence[Axes]) -> NDArray[Any]:
    shape = [size for group in groups for size in group.shape]
    units = zip(groups, flat.strides, strict=True)
    strides = [step * unit for group, unit in units for step in group.strides]
    return np.ndarray(shape, flat.dtype, flat.reshape(-1).view(np.uint8), strides=strides)
