"""Refuses a target whose arrays share memory, as `w` and `w.T` do, and would get differing values.

The writes are tried out on a copy of that memory. Ties, which are the very same view, have been
settled by then.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from itertools import combinations, pairwise
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from relume._contracts.reconstruction import Stage
from relume._data.boxes import Shape
from relume._data.casts import cast
from relume._data.leaf import Array
from relume._formats.reader import Reader
from relume._restore.plan import Fill
from relume._restore.transfer import source_values

_COMPARED_IN_PAIRS = 64


class _View(Struct):
    """An array's place in its device's memory, and what it is to hold. With no fill, it stays."""

    device: Hashable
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


class _Stretch(Struct):
    """A range of addresses, and the views whose own ranges make it up with no gap."""

    low: int
    high: int
    views: list[_View]


class Overlaps:
    """Where the arrays of one restore lie, so that each round is compared with the earlier ones."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._by_device: dict[Hashable, list[_Stretch]] = {}
        """In the order of their addresses."""
        self._apart: dict[Hashable, list[_View]] = {}
        """A first round's views, if none meets another. Only a second round needs stretches."""

    def problems(
        self, fills: Sequence[Fill], staying: Sequence[tuple[str, Array]]
    ) -> Iterator[str]:
        found = [_view_of(fill.label, fill.array, fill) for fill in fills]
        found += [_view_of(label, array, None) for label, array in staying]
        new: defaultdict[Hashable, list[_View]] = defaultdict(list)
        for view in filter(None, found):
            new[view.device].append(view)
        for device, views in new.items():
            is_first = device not in self._by_device
            stretches = self._by_device.setdefault(device, [])
            views.sort(key=attrgetter("low"))
            if is_first and not [one for one, two in pairwise(views) if one.high > two.low]:
                self._apart[device] = views
                continue
            stretches += [_Stretch(v.low, v.high, [v]) for v in self._apart.pop(device, ())]
            for view in views:
                _insert(stretches, view)
            own = set(map(id, views))
            places = {bisect_right(stretches, view.low, key=attrgetter("high")) for view in views}
            for place in sorted(places):
                if len(met := stretches[place].views) > 1:
                    now = (view if id(view) in own else _as_it_is_now(view) for view in met)
                    yield from self._judge([view for view in now if view])

    def _judge(self, views: list[_View]) -> Iterator[str]:
        views.sort(key=attrgetter("low"))
        if any(view.fill for view in views) and not _only_interleave(views):
            yield from _conflicts(self._reader, views)


def _view_of(label: str, array: Array, fill: Fill | None) -> _View | None:
    if len(array.boxes) != 1 or 0 in (shape := array.boxes[0].shape):
        return None
    if not (address := array.address()):
        return None
    device, start, strides = address
    below, above = _reach(shape, tuple(strides))
    low, high = start + below, start + above + array.dtype.itemsize
    return _View(device, low, high, start, strides, label, array, fill)


@lru_cache(maxsize=1024)
def _reach(shape: Shape, strides: tuple[int, ...]) -> tuple[int, int]:
    """Give the offsets of the lowest and the highest element from the first."""
    spans = [stride * (size - 1) for stride, size in zip(strides, shape, strict=True)]
    return sum(span for span in spans if span < 0), sum(span for span in spans if span > 0)


def _as_it_is_now(view: _View) -> _View | None:
    """Since its round, a model's array has been loaded, and a Build may have moved it."""
    if view.array.address() != (view.device, view.start, view.strides):
        return None
    is_loaded = view.fill and view.fill.stage is Stage.MODEL
    return structs.replace(view, fill=None) if is_loaded else view


def _insert(stretches: list[_Stretch], view: _View) -> None:
    first = bisect_right(stretches, view.low, key=attrgetter("high"))
    stop = bisect_left(stretches, view.high, key=attrgetter("low"))
    if not (met := stretches[first:stop]):
        stretches.insert(first, _Stretch(view.low, view.high, [view]))
        return
    views = met[0].views
    views += [*(other for stretch in met[1:] for other in stretch.views), view]
    low, high = min(view.low, met[0].low), max(view.high, met[-1].high)
    stretches[first:stop] = [_Stretch(low, high, views)]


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
