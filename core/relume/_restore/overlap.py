"""Refuses a target whose arrays share memory, as `w` and `w.T` do, and would get differing values.

The writes are tried out on a copy of that memory. Ties, which are the very same view, have been
settled by then.
"""

from collections.abc import Hashable, Iterator, Sequence
from itertools import combinations
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relume._data.casts import cast
from relume._data.leaf import Array
from relume._formats.reader import Reader
from relume._restore.plan import Fill
from relume._restore.transfer import source_values

_COMPARED_IN_PAIRS = 64


class _View(NamedTuple):
    """An array's place in its device's memory, and what it is to hold. With no fill, it stays."""

    low: int
    high: int
    start: int
    strides: Sequence[int]
    label: str
    array: Array
    fill: Fill | None

    def on(self, memory: NDArray[np.uint8], low: int) -> NDArray[Any]:
        shape, strides = self.array.boxes[0].shape, tuple(self.strides)
        return np.ndarray(shape, self._element, memory, self.start - low, strides)

    def outline(self) -> NDArray[Any]:
        """Give an array that has this one's addresses. It must never be read."""
        interface = {
            "version": 3,
            "data": (self.start, True),
            "shape": self.array.boxes[0].shape,
            "strides": tuple(self.strides),
            "typestr": self._element.str,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def values(self, reader: Reader) -> NDArray[Any]:
        box = self.array.boxes[0]
        if self.fill is None:
            values = self.array.get(box)
        else:
            values = cast(source_values(reader, self.fill, box), self.array.dtype, self.label)
        return values.view(self._element)

    @property
    def _element(self) -> np.dtype[Any]:
        """Bits are compared, so that a NaN equals itself."""
        return np.dtype((np.void, self.array.dtype.itemsize))


def overlap_problems(
    reader: Reader, fills: Sequence[Fill], staying: Sequence[tuple[str, Array]]
) -> Iterator[str]:
    arrays: list[tuple[str, Array, Fill | None]] = [(f.label, f.array, f) for f in fills]
    arrays += [(label, array, None) for label, array in staying]
    by_device: dict[Hashable, list[_View]] = {}
    for label, array, fill in arrays:
        if len(array.boxes) == 1 and array.boxes[0].size and (address := array.address()):
            device, start, strides = address
            steps = [s * (n - 1) for s, n in zip(strides, array.boxes[0].shape, strict=True)]
            low = start + sum(step for step in steps if step < 0)
            high = start + sum(step for step in steps if step > 0) + array.dtype.itemsize
            view = _View(low, high, start, strides, label, array, fill)
            by_device.setdefault(device, []).append(view)
    for views in by_device.values():
        for group in _groups(views):
            if any(view.fill for view in group) and not _only_interleave(group):
                yield from _conflicts(reader, group)


def _groups(views: list[_View]) -> Iterator[list[_View]]:
    """Give each run of two or more views whose ranges of addresses meet."""
    group: list[_View] = []
    high = 0
    for view in sorted(views, key=lambda view: view.low):
        if view.low >= high:
            if len(group) > 1:
                yield group
            group = []
        group.append(view)
        high = max(high, view.high)
    if len(group) > 1:
        yield group


def _only_interleave(group: list[_View]) -> bool:
    """A few views, such as the columns of a table, may be proved apart without reading anything."""
    if len(group) > _COMPARED_IN_PAIRS:
        return False
    pairs = combinations([view.outline() for view in group], 2)
    return not any(np.shares_memory(*pair) for pair in pairs)


def _conflicts(reader: Reader, group: list[_View]) -> Iterator[str]:
    low = group[0].low
    memory = np.empty(max(view.high for view in group) - low, np.uint8)
    for view in group:
        view.on(memory, low)[...] = view.values(reader)
    # The last one written cannot have been written over.
    for index, view in enumerate(group[:-1]):
        if (view.on(memory, low) != view.values(reader)).any():
            later = group[index + 1 :]
            other = next((v for v in later if np.shares_memory(view.outline(), v.outline())), view)
            yield (
                f"{view.label}: it shares memory with {other.label} in the target, and they would "
                "get differing values; give each its own memory, or leave one out of the target"
            )
            return
