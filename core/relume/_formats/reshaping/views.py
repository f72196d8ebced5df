"""Views: arrays whose every box can be traced to boxes of saved leaves.

A view is read by passing views of the caller's own memory down to the leaves, so most steps copy
nothing. Those that need scratch memory stay within the room that their `Gather` has.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from operator import sub
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume._data.boxes import Box, Shape
from relume._data.casts import cast
from relume._data.leaf import Array, Leaf
from relume._formats.reader import Reader, Request

_LEAST_ROOM = 64 << 10
_CAST_AT_ONCE = 1 << 16
_REQUEST_BYTES = 512 << 10
"""What one more request may cost, since the whole of each block that it touches is verified."""


class Gather:
    """The requests that are yet to be sent, and the bytes of scratch memory that may be taken."""

    def __init__(self, reader: Reader, room: int) -> None:
        self.reader, self.room = reader, max(room, _LEAST_ROOM)
        self._requests: dict[Leaf, list[Request]] = {}

    def add(self, leaf: Leaf, box: Box, out: NDArray[Any]) -> None:
        self._requests.setdefault(leaf, []).append((leaf, box, out))

    def send(self) -> None:
        # A leaf's requests go together, since some formats keep only the last leaf that they read.
        by_leaf, self._requests = self._requests, {}
        self.reader.read([request for requests in by_leaf.values() for request in requests])

    def beside(self, scratch: NDArray[Any]) -> Gather:
        """Give a gather for filling scratch memory, with the room that is left."""
        return Gather(self.reader, self.room - scratch.nbytes)


class View(ABC):
    """An array that is made of saved leaves. It never changes, and is asked for no empty box."""

    shape: Shape
    dtype: np.dtype[Any] | None = None
    """That of its leaves, unless they differ."""

    @abstractmethod
    def needs(self, box: Box) -> Iterator[tuple[Leaf, Box]]:
        """Give a few boxes of stored leaves that hold all of a box, and perhaps more."""

    @abstractmethod
    def read(self, box: Box, out: NDArray[Any], gather: Gather) -> None:
        """Have `out`, of any strides and dtype, hold a box once the gather has been sent."""

    def halves(self, box: Box) -> tuple[Box, Box]:
        """Cut a box across the axis that leaves the least to be read twice."""
        cuts = [_cut(box, axis) for axis, size in enumerate(box.shape) if size > 1]
        return min(cuts, key=lambda pair: sum(cost(self.needs(half)) for half in pair))

    def split(self, box: Box, elements: int) -> Iterator[Box]:
        if box.size <= max(elements, 1):
            yield box
        else:
            for half in self.halves(box):
                yield from self.split(half, elements)


def cost(needs: Iterable[tuple[Leaf, Box]]) -> int:
    """Estimate the bytes to read: a file gives all that lies between a box's first and last."""
    total = 0
    for leaf, box in needs:
        reach = 0
        for size, taken in zip(leaf.shape, box.shape, strict=True):
            reach = reach * size + taken - 1
        total += (reach + 1) * leaf.dtype.itemsize + request_cost(leaf)
    return total


def request_cost(leaf: Leaf) -> int:
    return min(leaf.nbytes // 8, _REQUEST_BYTES)


def _cut(box: Box, axis: int) -> tuple[Box, Box]:
    start, size = box.offset[axis], box.shape[axis]
    half = size // 2
    return _along(box, axis, start, half), _along(box, axis, start + half, size - half)


def _along(box: Box, axis: int, start: int, size: int) -> Box:
    return Box(_with(box.offset, axis, start), _with(box.shape, axis, size))


def _with(numbers: Shape, axis: int, number: int) -> Shape:
    return (*numbers[:axis], number, *numbers[axis + 1 :])


class Stored(View):
    """A leaf that has data of its own. Casts happen here, where the order of the file is known."""

    def __init__(self, leaf: Leaf) -> None:
        self.shape, self.dtype, self._leaf = leaf.shape, leaf.dtype, leaf

    def needs(self, box: Box) -> Iterator[tuple[Leaf, Box]]:
        yield self._leaf, box

    def read(self, box: Box, out: NDArray[Any], gather: Gather) -> None:
        if out.dtype == self._leaf.dtype:
            gather.add(self._leaf, box, out)
            return
        for part in box.split(gather.room // self._leaf.dtype.itemsize):
            self._convert(part, out[part.slices(box)], gather.reader)

    def _convert(self, box: Box, out: NDArray[Any], reader: Reader) -> None:
        values = np.empty(box.shape, self._leaf.dtype)
        reader.read([(self._leaf, box, values)])
        cast_into(out, values, self._leaf.path)


def cast_into(out: NDArray[Any], values: NDArray[Any], path: str) -> None:
    for part in Box.whole(values.shape).split(_CAST_AT_ONCE):
        out[part.slices()] = cast(values[part.slices()], out.dtype, path)


class Transposed(View):
    """Another view with its axes in another order."""

    def __init__(self, inner: View, axes: Sequence[int]) -> None:
        self.shape, self._inner = tuple(inner.shape[axis] for axis in axes), inner
        self.dtype = inner.dtype
        self._back = sorted(range(len(axes)), key=axes.__getitem__)

    def needs(self, box: Box) -> Iterator[tuple[Leaf, Box]]:
        return self._inner.needs(self._inside(box))

    def read(self, box: Box, out: NDArray[Any], gather: Gather) -> None:
        self._inner.read(self._inside(box), out.transpose(self._back), gather)

    def _inside(self, box: Box) -> Box:
        return Box(*(tuple(numbers[axis] for axis in self._back) for numbers in box))


class Joined(View):
    """Views that stand side by side along one axis."""

    def __init__(self, parts: Sequence[View], axis: int) -> None:
        self._places: list[tuple[View, Box]] = []
        end = 0
        for part in parts:
            self._places.append((part, _along(Box.whole(part.shape), axis, end, part.shape[axis])))
            end += part.shape[axis]
        self.shape = _with(parts[0].shape, axis, end)
        if len({part.dtype for part in parts}) == 1:
            self.dtype = parts[0].dtype

    def needs(self, box: Box) -> Iterator[tuple[Leaf, Box]]:
        for part, inside, _ in self._met(box):
            yield from part.needs(inside)

    def read(self, box: Box, out: NDArray[Any], gather: Gather) -> None:
        for part, inside, shared in self._met(box):
            part.read(inside, out[shared.slices(box)], gather)

    def _met(self, box: Box) -> Iterator[tuple[View, Box, Box]]:
        """Give each part that a box meets, and what they share: within the part, and the whole."""
        for part, place in self._places:
            if shared := place.intersect(box):
                yield part, Box(tuple(map(sub, shared.offset, place.offset)), shared.shape), shared


class Grown(View):
    """Another view in the leading corner. The rest has the values of a live array, or zeros."""

    def __init__(self, inner: View, shape: Shape, rest: Array | None) -> None:
        self.shape, self.rest, self._inner = shape, rest, inner

    def needs(self, box: Box) -> Iterator[tuple[Leaf, Box]]:
        if corner := box.intersect(Box.whole(self._inner.shape)):
            yield from self._inner.needs(corner)

    def read(self, box: Box, out: NDArray[Any], gather: Gather) -> None:
        corner = box.intersect(Box.whole(self._inner.shape))
        if corner:
            self._inner.read(corner, out[corner.slices(box)], gather)
        for part in _beyond(box, corner) if corner else [box]:
            if self.rest is None:
                out[part.slices(box)] = 0
            else:
                cast_into(out[part.slices(box)], self.rest.get(part), "the target")


def _beyond(box: Box, corner: Box) -> Iterator[Box]:
    """Give the boxes that remain of one without its leading corner."""
    for axis, (start, size) in enumerate(zip(*corner, strict=True)):
        if size < box.shape[axis]:
            yield _along(box, axis, start + size, box.shape[axis] - size)
        box = _along(box, axis, start, size)
