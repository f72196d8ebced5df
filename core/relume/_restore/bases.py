"""Checks that the target already holds the values of the leaves that were omitted."""

from collections.abc import Iterator, Sequence

from relume._data.boxes import Box
from relume._data.copies import make_readable
from relume._data.digests import fingerprint
from relume._data.errors import listing
from relume._data.leaf import Array
from relume._live.fingerprints import partial_fingerprints
from relume._restore.plan import Omitted

Partials = dict[str, list[tuple[Box, int]]]
"""For each omitted leaf, the fingerprint of each box that one rank holds."""
Fingerprints = dict[str, str | None]
"""For each omitted leaf, that of all its boxes. It is None if two replicas of one differ."""


def partials_of(omitted: Sequence[Omitted]) -> Partials:
    held = {
        _key(item): (array, _saved_part(array, item))
        for item in omitted
        if (array := item.node.array) and not _obstacle(item)
    }
    make_readable(array for array, _ in held.values())
    parts = [(array, box) for array, boxes in held.values() for box in boxes]
    sums = iter(partial_fingerprints(parts))
    return {key: [(box, next(sums)) for box in boxes] for key, (_, boxes) in held.items()}


def _saved_part(array: Array, item: Omitted) -> list[Box]:
    """Give this rank's boxes of the leading corner, which is all of an array that has not grown."""
    corner = Box.whole(item.leaf.shape)
    return [part for box in array.boxes if (part := box.intersect(corner))]


def fingerprints_of(by_rank: Sequence[Partials]) -> Fingerprints:
    parts: dict[str, set[tuple[Box, int]]] = {}
    for partials in by_rank:
        for key, own in partials.items():
            parts.setdefault(key, set()).update(own)
    return {key: _whole(held) for key, held in parts.items()}


def _whole(parts: set[tuple[Box, int]]) -> str | None:
    by_box = dict(parts)
    return fingerprint(by_box.values()) if len(by_box) == len(parts) else None


def base_problems(omitted: Sequence[Omitted], fingerprints: Fingerprints) -> Iterator[str]:
    differing = []
    for item in omitted:
        if obstacle := _obstacle(item):
            yield (
                f"{item.node.label}: it was omitted as {item.leaf.dtype}, and has {obstacle}; "
                "load the base first"
            )
        elif fingerprints[_key(item)] != item.leaf.fingerprint:
            differing.append(item.node.label)
    if differing:
        yield (
            f"omitted from the checkpoint, and the target's values are not the ones it was saved "
            f"with: {listing(differing)}; load the same base weights first"
        )


def _obstacle(item: Omitted) -> str | None:
    """Say what keeps an array from being compared at all."""
    array = item.node.array
    assert array
    if array.abstract:
        return "no values"
    return None if array.dtype == item.leaf.dtype else f"the dtype {array.dtype}"


def _key(item: Omitted) -> str:
    return f"{item.node.path} <- {item.leaf.name}"
