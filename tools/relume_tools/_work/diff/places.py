"""Decides which value of one checkpoint is compared with which of the other."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from relume.plugin import Keys, Ranked, Record
from relume_tools._state.names import Segments, label, segments
from relume_tools._state.trees import children


@dataclass(frozen=True)
class Container:
    """Stands for a container among the values, so that a tuple and a list are told apart."""

    name: str


class Place(NamedTuple):
    """One value of a checkpoint, or a `Container`, and where it is."""

    keys: Keys
    rank_suffix: str
    """Such as " (rank 1)". It is empty for rank 0, and for a value that all ranks share."""
    value: Any

    @property
    def path(self) -> str:
        return label(self.keys) + self.rank_suffix


Index = dict[object, Place]
"""One checkpoint's places. A place is compared with the other's that has an equal key."""


def index_both(a: Record, b: Record) -> tuple[Index, Index]:
    left, right = list(_places(a.tree)), list(_places(b.tree))
    if a.foreign or b.foreign:
        # Another tool's file may flatten names, and need not know one container from another.
        containers = {
            segments(place.keys) for place in left + right if isinstance(place.value, Container)
        }
        left, right = _without_containers(left, containers), _without_containers(right, containers)
        loose_left, loose_right = _by_segments(left), _by_segments(right)
        # If one file has both `a.b` and `a/b`, only exact paths keep them apart.
        if len(loose_left) == len(left) and len(loose_right) == len(right):
            return loose_left, loose_right
    return _by_path(left), _by_path(right)


def _by_path(places: list[Place]) -> Index:
    return {place.path: place for place in places}


def _by_segments(places: list[Place]) -> Index:
    return {(segments(place.keys), place.rank_suffix): place for place in places}


def _places(node: Any, keys: Keys = (), rank_suffix: str = "") -> Iterator[Place]:
    if isinstance(node, Ranked):
        for rank, value in node.values.items():
            yield from _places(value, keys, f" (rank {rank})" if rank else rank_suffix)
    elif isinstance(node, dict) or children(node):
        name = "dict" if isinstance(node, dict) else type(node).__name__
        yield Place(keys, rank_suffix, Container(name))
        for key, child in children(node).items():
            yield from _places(child, (*keys, key), rank_suffix)
    else:
        yield Place(keys, rank_suffix, node)


def _without_containers(places: list[Place], containers: set[Segments]) -> list[Place]:
    return [
        place
        for place in places
        if not (_may_be_container(place.value) and segments(place.keys) in containers)
    ]


def _may_be_container(value: object) -> bool:
    """Tools write an empty container in different ways: Orbax as None, and flax as a dict."""
    is_empty_sequence = type(value) in (tuple, list) and not value
    return value is None or is_empty_sequence or isinstance(value, Container)
