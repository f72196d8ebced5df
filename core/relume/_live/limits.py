"""Refuses a tree that is too large or too deep, before any time goes into walking it."""

from fractions import Fraction
from typing import Any

from relume._data.errors import UnsupportedError
from relume._data.paths import spell
from relume._data.record import Fields
from relume._data.values import CONTAINERS, IMMUTABLE, MAX_DEPTH, MAX_LEAVES, MAX_VALUES
from relume._live.node import PATH_SHOWN

_COLLECTIONS = tuple(CONTAINERS)
_MAY_HOLD_INTEGERS = (tuple, frozenset, range, Fraction)
_VALUES_PER_OBJECT = MAX_VALUES // MAX_LEAVES // 2


class Sizes:
    """The extent of each container met so far, so that a shared one is not visited again."""

    def __init__(self, *, checks_keys: bool = True) -> None:
        self._checks_keys = checks_keys
        # Each entry holds its container, so that no other object can take its ID.
        self._known: dict[int, tuple[int, int, object]] = {}

    def check(self, value: object, depth: int, path: str) -> None:
        if self._measure(value, depth, path)[0] > MAX_VALUES:
            raise UnsupportedError(
                f"{path or 'the tree'} is past the limit of {MAX_LEAVES:,} arrays or "
                f"{MAX_VALUES:,} plain values; stack them into larger arrays"
            )

    def _measure(self, value: Any, depth: int, path: str) -> tuple[int, int]:
        """Give the number of values in a tree, and the levels of containers below its own."""
        if depth > MAX_DEPTH:
            raise too_deep(path)
        if not isinstance(value, _COLLECTIONS):
            return 1, 0
        if id(value) not in self._known:
            parts = value
            if isinstance(value, dict):
                parts = _parts_of_mapping(value)
                if self._checks_keys and {*map(type, value)} != {str}:
                    _require_spellable(value, path)
            others = [part for part in parts if type(part) not in IMMUTABLE]
            size, height = len(parts), 0
            for part in others:
                if isinstance(part, _COLLECTIONS):
                    count, below = self._measure(part, depth + 1, path)
                    size, height = size + count, max(height, below + 1)
                else:
                    size += _VALUES_PER_OBJECT
            self._known[id(value)] = size, height, value
        size, height, _ = self._known[id(value)]
        if depth + height > MAX_DEPTH:
            raise too_deep(path)
        return size, height


def _parts_of_mapping(mapping: dict[Any, Any]) -> list[Any]:
    if type(mapping) is Fields and mapping.optional:
        # Each of those is measured alone, since it may be left out.
        return [*mapping, *(part for key, part in mapping.items() if key not in mapping.optional)]
    return [*mapping, *mapping.values()]


def _require_spellable(mapping: dict[Any, Any], path: str) -> None:
    try:
        spell(key for key in mapping if type(key) is not str and not _is_short(key))
    except ValueError as error:
        raise UnsupportedError(
            f"{path or 'the tree'} has a key that is too long for a path; make it text or bytes"
        ) from error


def _is_short(key: object) -> bool:
    """Python refuses to print an integer of thousands of digits, alone or inside another key."""
    return key.bit_length() < 1000 if type(key) is int else not isinstance(key, _MAY_HOLD_INTEGERS)


def too_deep(path: str) -> UnsupportedError:
    where = path[:PATH_SHOWN] or "the tree"
    return UnsupportedError(f"{where} holds itself (a cycle), or is nested over {MAX_DEPTH} deep")
