"""Finds the differences between two checkpoints, reading a part of one array at a time."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from relume import Leaf
from relume.plugin import Box, Record
from relume_tools._state.arrays import fingerprint, read
from relume_tools._state.sizes import Advance, Progress
from relume_tools._state.wording import brief
from relume_tools._work.diff.gaps import Gaps, larger_gaps
from relume_tools._work.diff.places import Container, Index, Place, index_both

_ELEMENTS_READ_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class Difference:
    """One way in which the checkpoints differ at one path. What does not apply is None."""

    path: str
    kind: str
    a: object = None
    b: object = None
    differing: int | None = None
    elements: int | None = None
    """With `differing`, set only for arrays whose values differ."""
    max_abs: float | None = None
    max_rel: float | None = None

    def __str__(self) -> str:
        if self.kind.startswith("only"):
            return f"{self.kind} ({self.a or self.b})"
        return f"{self.kind}: {self.a} in A, {self.b} in B"


@dataclass(frozen=True)
class Comparison:
    """The result of comparing two checkpoints."""

    differences: list[Difference]
    paths_in_common: int
    max_abs: float
    """With `max_rel`, the largest gap in any array, those within the tolerance included."""
    max_rel: float


def compare(
    a: Record,
    b: Record,
    *,
    atol: float | None,
    rtol: float | None,
    ignore_dtype: bool,
    progress: Progress,
) -> Comparison:
    left, right = index_both(a, b)
    found = [
        Difference(one.path, "only in A", a=_describe(one.value)) for one in _only_in(left, right)
    ]
    found += [
        Difference(one.path, "only in B", b=_describe(one.value)) for one in _only_in(right, left)
    ]
    shared = [key for key in left if key in right]
    ours, theirs = [left[key] for key in shared], [right[key] for key in shared]
    total = sum(place.value.nbytes for place in ours if isinstance(place.value, Leaf))
    with progress("Comparing", total) as advance:
        comparer = _ValueComparer(atol=atol, rtol=rtol, ignore_dtype=ignore_dtype, advance=advance)
        for first, second in zip(ours, theirs, strict=True):
            found += comparer.differences(first.path, first.value, second.value)
    if not (a.foreign or b.foreign):
        found += _tie_differences(ours, theirs)
    max_abs, max_rel = comparer.largest
    return Comparison(
        differences=found,
        paths_in_common=sum(not isinstance(place.value, Container) for place in ours),
        max_abs=max_abs,
        max_rel=max_rel,
    )


def _only_in(own: Index, other: Index) -> Iterator[Place]:
    """Give the places that the other side lacks. A container is left out if its contents follow."""
    alone = [place for key, place in own.items() if key not in other]
    for index, place in enumerate(alone):
        following = alone[index + 1].path if index + 1 < len(alone) else ""
        without_rank = place.path.partition(" (")[0]
        if not (isinstance(place.value, Container) and following.startswith(f"{without_rank}/")):
            yield place


def _tie_differences(a: list[Place], b: list[Place]) -> Iterator[Difference]:
    ties_a, ties_b = _ties(a), _ties(b)
    for path in sorted(ties_a.keys() | ties_b.keys()):
        if ties_a.get(path) != ties_b.get(path):
            first, second = ties_a.get(path, "nothing"), ties_b.get(path, "nothing")
            yield Difference(path, "tied to", first, second)


def _ties(places: list[Place]) -> dict[str, str]:
    """Name the first path that each leaf is tied to, whichever of them holds the data."""
    groups: dict[str, list[str]] = {}
    for place in places:
        if isinstance(place.value, Leaf):
            groups.setdefault(place.value.tied_to or place.value.name, []).append(place.path)
    return {path: min(group) for group in groups.values() for path in group if path != min(group)}


@dataclass
class _ValueComparer:
    """Compares pairs of values under one tolerance. `largest` grows with each pair of arrays."""

    atol: float | None
    rtol: float | None
    ignore_dtype: bool
    advance: Advance
    largest: tuple[float, float] = (0, 0)
    """The largest absolute and relative gap so far."""

    def differences(self, path: str, a: Any, b: Any) -> Iterator[Difference]:
        if isinstance(a, Leaf) and isinstance(b, Leaf):
            yield from self._of_leaves(path, a, b)
        elif type(a) is not type(b) and not (self.ignore_dtype and _are_numbers(a, b)):
            yield Difference(path, "type", _describe_type(a), _describe_type(b))
        elif _are_numbers(a, b):
            gaps = Gaps(self.atol, self.rtol)
            gaps.add(np.array(a), np.array(b))
            if gaps.differing:
                max_abs, max_rel = gaps.largest
                yield Difference(
                    path, "value", brief(a), brief(b), max_abs=max_abs, max_rel=max_rel
                )
        elif not _are_same(a, b):
            kind = "type" if isinstance(a, Container) else "value"
            yield Difference(path, kind, _describe(a), _describe(b))

    def _of_leaves(self, path: str, a: Leaf, b: Leaf) -> Iterator[Difference]:
        if a.dtype != b.dtype and not self.ignore_dtype:
            yield Difference(path, "dtype", str(a.dtype), str(b.dtype))
        if a.trainable != b.trainable and None not in (a.trainable, b.trainable):
            yield Difference(path, "trainable", a.trainable, b.trainable)
        if a.shape != b.shape:
            yield Difference(path, "shape", list(a.shape), list(b.shape))
        elif a.omitted or b.omitted:
            first, second = fingerprint(a), fingerprint(b)
            if first != second:
                yield Difference(path, "fingerprint of omitted values", first, second)
        else:
            gaps = self._measure(a, b)
            self.largest = larger_gaps(self.largest, gaps.largest)
            if gaps.differing:
                max_abs, max_rel = gaps.largest
                yield Difference(
                    path,
                    "values",
                    differing=gaps.differing,
                    elements=prod(a.shape),
                    max_abs=max_abs,
                    max_rel=max_rel,
                )

    def _measure(self, a: Leaf, b: Leaf) -> Gaps:
        gaps = Gaps(self.atol, self.rtol)
        for box in Box.whole(a.shape).split(_ELEMENTS_READ_AT_ONCE):
            gaps.add(read(a, box), read(b, box))
            self.advance(box.size * a.dtype.itemsize)
        return gaps


def _describe(value: object) -> str:
    return value.name if isinstance(value, Container) else brief(value)


def _describe_type(value: object) -> str:
    return _describe(value) if isinstance(value, Leaf | Container) else type(value).__name__


def _are_numbers(*values: object) -> bool:
    def is_number(value: object) -> bool:
        if isinstance(value, np.generic):
            return value.dtype.kind not in "SUMm"
        # A larger integer may overflow a float, so it is only compared for equality.
        return isinstance(value, float | complex) or (type(value) is int and abs(value) < 2**1000)

    return all(map(is_number, values))


def _are_same(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray | np.generic):
        return bool((a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()))
    if isinstance(a, set | frozenset):
        return sorted(map(repr, a)) == sorted(map(repr, b))
    if isinstance(a, Container) or type(a).__module__.partition(".")[0] in ("builtins", "pathlib"):
        return bool(a == b)
    # An object of a trusted file need not define equality.
    return pickle.dumps(a) == pickle.dumps(b)
