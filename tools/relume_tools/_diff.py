"""`relume diff`: how two checkpoints differ, in structure and in values."""

import pickle
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from math import prod
from typing import Any

import numpy as np

from relume import Checkpoint, Leaf
from relume.plugin import Box, Keys, Ranked, Record
from relume_tools import _terminal as terminal
from relume_tools._arrays import fingerprint, read
from relume_tools._gaps import Gaps
from relume_tools._terminal import brief, count, plural
from relume_tools._trees import children, label, segments

_ELEMENTS_READ_AT_ONCE = 1 << 24


@dataclass
class Difference:
    path: str
    kind: str
    a: object = None
    b: object = None
    differing: int | None = None
    elements: int | None = None
    max_abs: float | None = None
    max_rel: float | None = None

    def __str__(self) -> str:
        if self.kind.startswith("only"):
            return f"{self.kind} ({self.a or self.b})"
        return f"{self.kind}: {self.a} in A, {self.b} in B"


@dataclass
class _Container:
    """Stands for a container among the values, so that a tuple and a list are told apart."""

    name: str


def _places(node: Any, keys: Keys, rank: str) -> Iterator[tuple[Keys, str, Any]]:
    if isinstance(node, Ranked):
        for number, value in node.values.items():
            yield from _places(value, keys, f" (rank {number})" if number else rank)
    elif isinstance(node, dict) or children(node):
        yield keys, rank, _Container("dict" if isinstance(node, dict) else type(node).__name__)
        for key, child in children(node).items():
            yield from _places(child, (*keys, key), rank)
    else:
        yield keys, rank, node


def _is_hollow(value: object) -> bool:
    """Tools write an empty container in different ways: Orbax as None, and flax as a dict."""
    return (
        value is None or (type(value) in (tuple, list) and not value) or type(value) is _Container
    )


def _index(a: Record, b: Record) -> list[dict[object, tuple[str, Any]]]:
    """Give each side's paths and values, under keys that are equal for those to compare."""
    sides = [list(_places(record.tree, (), "")) for record in (a, b)]
    if a.foreign or b.foreign:
        # Another tool's file may flatten names, and need not know one container from another.
        containers = {
            segments(keys) for side in sides for keys, _, value in side if type(value) is _Container
        }
        sides = [
            [
                place
                for place in side
                if not (_is_hollow(place[2]) and segments(place[0]) in containers)
            ]
            for side in sides
        ]
        loose: list[dict[object, tuple[str, Any]]] = [
            {(segments(keys), rank): (label(keys) + rank, value) for keys, rank, value in side}
            for side in sides
        ]
        if [*map(len, loose)] == [*map(len, sides)]:
            return loose
    return [
        {label(keys) + rank: (label(keys) + rank, value) for keys, rank, value in side}
        for side in sides
    ]


def _describe(value: object) -> str:
    return value.name if isinstance(value, _Container) else brief(value)


def _ties(side: dict[object, tuple[str, Any]], shared: set[object]) -> dict[str, str]:
    """Name the first path that each leaf is tied to, whichever of them holds the data."""
    groups: dict[str, list[str]] = {}
    for key, (path, value) in side.items():
        if key in shared and isinstance(value, Leaf):
            groups.setdefault(value.tied_to or value.name, []).append(path)
    return {path: min(group) for group in groups.values() for path in group if path != min(group)}


@dataclass
class _Comparison:
    atol: float | None
    rtol: float | None
    ignore_dtype: bool
    advance: Callable[[int], None]
    largest: tuple[float, float] = (0, 0)

    def values(self, path: str, a: Any, b: Any) -> Iterator[Difference]:
        if isinstance(a, Leaf) and isinstance(b, Leaf):
            yield from self._leaves(path, a, b)
        elif type(a) is not type(b) and not (self.ignore_dtype and _are_numbers(a, b)):
            first, second = (
                _describe(x) if isinstance(x, Leaf | _Container) else type(x).__name__
                for x in (a, b)
            )
            yield Difference(path, "type", first, second)
        elif _are_numbers(a, b):
            gaps = Gaps(self.atol, self.rtol)
            gaps.add(np.array(a), np.array(b))
            if gaps.differing:
                yield Difference(path, "value", brief(a), brief(b), None, None, *gaps.largest)
        elif not _are_same(a, b):
            kind = "type" if isinstance(a, _Container) else "value"
            yield Difference(path, kind, _describe(a), _describe(b))

    def _leaves(self, path: str, a: Leaf, b: Leaf) -> Iterator[Difference]:
        if a.dtype != b.dtype and not self.ignore_dtype:
            yield Difference(path, "dtype", str(a.dtype), str(b.dtype))
        if a.trainable != b.trainable and None not in (a.trainable, b.trainable):
            yield Difference(path, "trainable", a.trainable, b.trainable)
        if a.shape != b.shape:
            yield Difference(path, "shape", list(a.shape), list(b.shape))
        elif a.omitted or b.omitted:
            if (prints := (fingerprint(a), fingerprint(b)))[0] != prints[1]:
                yield Difference(path, "fingerprint of omitted values", *prints)
        else:
            gaps = self._measure(a, b)
            if gaps.differing:
                counts = gaps.differing, prod(a.shape)
                yield Difference(path, "values", None, None, *counts, *gaps.largest)

    def _measure(self, a: Leaf, b: Leaf) -> Gaps:
        gaps = Gaps(self.atol, self.rtol)
        for box in Box.whole(a.shape).split(_ELEMENTS_READ_AT_ONCE):
            gaps.add(read(a, box), read(b, box))
            self.advance(box.size * a.dtype.itemsize)
        self.largest = max(self.largest[0], gaps.largest[0]), max(self.largest[1], gaps.largest[1])
        return gaps


def _are_numbers(*values: object) -> bool:
    def is_number(value: object) -> bool:
        if isinstance(value, np.generic):
            return value.dtype.kind not in "SUMm"
        return isinstance(value, float | complex) or (type(value) is int and abs(value) < 2**1000)

    return all(map(is_number, values))


def _are_same(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray | np.generic):
        return bool((a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()))
    if isinstance(a, set | frozenset):
        return sorted(map(repr, a)) == sorted(map(repr, b))
    if type(a).__module__.partition(".")[0] in ("builtins", "pathlib", "relume_tools"):
        return bool(a == b)
    # An object of a trusted file need not define equality.
    return pickle.dumps(a) == pickle.dumps(b)


def _one_sided(own: Any, other: Any, side: str) -> Iterator[Difference]:
    alone = [own[key] for key in own if key not in other]
    for index, (path, value) in enumerate(alone):
        following = alone[index + 1][0] if index + 1 < len(alone) else ""
        if not (isinstance(value, _Container) and following.startswith(path.split(" (")[0] + "/")):
            yield Difference(path, f"only in {side.upper()}", **{side: _describe(value)})  # type: ignore[arg-type]


def _print_differences(found: list[Difference]) -> None:
    if rows := [[one.path, str(one)] for one in found if one.elements is None]:
        terminal.say()
        terminal.print_table(rows, "<<", last_needs=40)
    if arrays := [one for one in found if one.elements is not None]:
        rows = [["array", "differing", "max abs", "max rel"]]
        for one in arrays:
            share = f"{count(one.differing or 0)} of {count(one.elements or 0)}"
            rows.append([one.path, share, f"{one.max_abs:.3g}", f"{one.max_rel:.3g}"])
        terminal.say()
        terminal.print_table(rows, "<>>>", header=True)
    if found:
        terminal.say()


def diff(
    a: Checkpoint,
    b: Checkpoint,
    *,
    atol: float | None,
    rtol: float | None,
    ignore_dtype: bool,
    as_json: bool,
) -> bool:
    """Print the differences, and say whether there are any."""
    left, right = _index(a.record, b.record)
    pairs = [(*left[key], right[key][1]) for key in left if key in right]
    found = [*_one_sided(left, right, "a"), *_one_sided(right, left, "b")]
    total = sum(value.nbytes for _, value, _ in pairs if isinstance(value, Leaf))
    with terminal.progress("Comparing", total) as advance:
        comparison = _Comparison(atol, rtol, ignore_dtype, advance)
        found += [difference for pair in pairs for difference in comparison.values(*pair)]
    if not (a.record.foreign or b.record.foreign):
        ties = [_ties(side, left.keys() & right.keys()) for side in (left, right)]
        for path in sorted(ties[0].keys() | ties[1].keys()):
            if ties[0].get(path) != ties[1].get(path):
                first, second = (side.get(path, "nothing") for side in ties)
                found.append(Difference(path, "tied to", first, second))
    max_abs, max_rel = comparison.largest
    if as_json:
        entries = [{k: v for k, v in asdict(one).items() if v is not None} for one in found]
        report = {"a": a.path, "b": b.path, "same": not found, "max_abs": max_abs}
        terminal.print_json(report | {"max_rel": max_rel, "differences": entries})
        return bool(found)
    terminal.say(f"A: {terminal.place(a.path)}")
    terminal.say(f"B: {terminal.place(b.path)}")
    _print_differences(found)
    compared = sum(not isinstance(value, _Container) for _, value, _ in pairs)
    verdict = plural(len(found), "difference") if found else "No differences"
    verdict += " beyond the tolerance" * (not found and max_abs > 0)
    terminal.say(f"{verdict}; {plural(compared, 'path')} in common.", bold=True)
    if max_abs:
        terminal.say(
            f"Largest difference in arrays: {max_abs:.3g} absolute, {max_rel:.3g} relative."
        )
    return bool(found)
