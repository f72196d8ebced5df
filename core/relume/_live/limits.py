"""Refuses a tree that is too large or too deep, before any time goes into walking it."""

from typing import Any

from relume._data.errors import UnsupportedError
from relume._data.values import CONTAINERS, IMMUTABLE, MAX_DEPTH, MAX_LEAVES, MAX_VALUES
from relume._live.node import PATH_SHOWN

_COLLECTIONS = tuple(CONTAINERS)
_VALUES_PER_OBJECT = MAX_VALUES // MAX_LEAVES // 2


class Sizes:
    """The size of each container met so far, so that a shared one is counted without a revisit."""

    def __init__(self) -> None:
        # Each entry holds its container, so that no other object can take its ID.
        self._known: dict[int, tuple[int, object]] = {}

    def check(self, value: object, depth: int, path: str) -> None:
        if self._count(value, depth, path) > MAX_VALUES:
            raise UnsupportedError(
                f"{path or 'the tree'} is past the limit of {MAX_LEAVES:,} arrays or "
                f"{MAX_VALUES:,} plain values; stack them into larger arrays"
            )

    def _count(self, value: Any, depth: int, path: str) -> int:
        if depth > MAX_DEPTH:
            raise too_deep(path)
        if not isinstance(value, _COLLECTIONS):
            return 1
        if id(value) not in self._known:
            parts = [*value, *value.values()] if isinstance(value, dict) else value
            others = [part for part in parts if type(part) not in IMMUTABLE]
            nested = [part for part in others if isinstance(part, _COLLECTIONS)]
            size = len(parts) + (len(others) - len(nested)) * _VALUES_PER_OBJECT
            size += sum(self._count(part, depth + 1, path) for part in nested)
            self._known[id(value)] = size, value
        return self._known[id(value)][0]


def too_deep(path: str) -> UnsupportedError:
    where = path[:PATH_SHOWN] or "the tree"
    return UnsupportedError(f"{where} holds itself (a cycle), or is nested over {MAX_DEPTH} deep")
