"""Finds what an object's own load passes over, by asking for its state once more.

A plain value was passed over if it is what it was before, and not what was given. So a clock, or a
count of restarts, is left in peace. An array was if it is not what was given. Neither was if the
object has put it aside for later, as a sampler does with its position.
"""

import re
from collections.abc import Iterator
from copy import deepcopy
from functools import lru_cache
from itertools import islice
from types import CodeType
from typing import Any

import numpy as np

from relume._data.copies import make_readable
from relume._data.leaf import Array
from relume._data.paths import Keys
from relume._data.values import COLLECTIONS, IMMUTABLE, entries, is_empty, is_plain
from relume._live.attributes import attributes_of
from relume._live.code import READING, is_installed, methods_of, operands, with_methods
from relume._live.node import Node
from relume._live.walk import Walk

_ABSENT = object()
_DEPTH = 4
_ITEMS_SEARCHED = 64
_MOST_REACHED = 4096
_ELEMENTS_AT_ONCE = 1 << 20
_REMARK = re.compile(r"(^|_)(version|rank|world_size|host|hostname|device|path|dir)($|_)")
"""Entries that tell where and by what a state was saved, and are not meant to be loaded."""

_Entries = dict[Keys, Any]
"""Each array of a state, and a copy of each plain value."""


class Trace:
    """What one object was before its load, and what the load is given."""

    def __init__(self, holder: object, present: Node) -> None:
        self._holder = holder
        self._before = dict(_entries(present))
        self._given: _Entries = {}
        self._reached: dict[Keys, Any] = {}

    def begin(self, state: object) -> bool:
        """Call this just before the load. It says whether the object may be asked afterwards."""
        self._reached = _reach(self._holder)
        kind: type = type(self._holder)
        if _changes_when_asked(kind) or any(map(_starts_when_asked, self._reached.values())):
            return False
        self._given = dict(_entries(Walk(lenient=True).root(state)))
        return True

    def passed_over(self, loaded: object, present: Node) -> list[Keys]:
        after = dict(_entries(present))
        # An object that gives other entries than it got may have renamed them.
        converts = any(keys not in self._given and not is_empty(v) for keys, v in after.items())
        suspects = [
            keys
            for keys, given in self._given.items()
            if (keys in after or not (converts or is_empty(given)))
            and not any(_REMARK.search(str(key)) for key in keys[-1:])
            and self._was_left(given, self._before.get(keys, _ABSENT), after.get(keys, _ABSENT))
        ]
        gained = self._gained(loaded) if suspects else {}
        return [keys for keys in suspects if not self._is_put_aside(keys, gained)]

    def _was_left(self, given: object, before: object, after: object) -> bool:
        if isinstance(after, Array):
            return isinstance(given, Array) and _differ(given, after)
        return _is_same(after, before) and not _is_same(after, given)

    def _gained(self, loaded: object) -> dict[Keys, Any]:
        """Give what the load has put in the object."""
        before = self._reached | {(): loaded}
        return {keys: v for keys, v in _reach(loaded).items() if before.get(keys, _ABSENT) is not v}

    def _is_put_aside(self, keys: Keys, gained: dict[Keys, Any]) -> bool:
        given = self._given[keys]
        if keys and any(isinstance(held, dict) and keys[-1] in held for held in gained.values()):
            return True
        if isinstance(given, Array):
            return any(held is given.value for held in gained.values())
        # Another entry may happen to have the same value.
        others = {str(other[-1]) for other in self._given if other and other[-1:] != keys[-1:]}
        return any(
            type(held) is type(given) and _is_same(held, given)
            for place, held in gained.items()
            if str(place[-1]).lstrip("_") not in others
        )


def _entries(node: Node, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """An object inside the state is left out, since it has been loaded by itself."""
    if node.array:
        yield keys, node.array
    elif node.children:
        for key, child in node.children.items():
            yield from _entries(child, (*keys, key))
    elif not node.branch and is_plain(node.value):
        yield keys, node.value if type(node.value) in IMMUTABLE else deepcopy(node.value)


def _reach(holder: object) -> dict[Keys, Any]:
    """Give an object and what it holds, nearest first."""
    reached: dict[Keys, Any] = {(): holder}
    queue: list[Keys] = [()]
    for keys in queue:
        value = reached[keys]
        if len(keys) == _DEPTH or len(queue) > _MOST_REACHED or type(value) in IMMUTABLE:
            continue
        items = islice(entries(value), _ITEMS_SEARCHED) if isinstance(value, COLLECTIONS) else ()
        for key, part in (*attributes_of(value).items(), *items):
            queue.append((*keys, key if type(key) in IMMUTABLE else id(key)))
            reached[queue[-1]] = part
    return reached


@lru_cache(1024)
def _changes_when_asked(kind: type) -> bool:
    """Asking one that flushes or resets something as it answers would undo a part of the load."""
    called = with_methods(kind, frozenset({"state_dict", "get_state"}), _attributes_read)
    codes = [function.__code__ for name, function in methods_of(kind) if name in called]
    return "clear" in called or any(operands(code, "STORE_ATTR") - {"_metadata"} for code in codes)


def _attributes_read(code: CodeType) -> frozenset[str]:
    return operands(code, *READING)


def _starts_when_asked(value: object) -> bool:
    """A library's loader takes up its position only as it starts, and `state_dict` may start it."""
    kind = type(value)
    if callable(value) or not (hasattr(kind, "__iter__") or hasattr(kind, "__next__")):
        return False
    return any(
        is_installed(base.__module__) and vars(base).keys() & {"load_state_dict", "set_state"}
        for base in kind.__mro__
    )


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, Array) or isinstance(other, Array):
        return False
    if type(one) is np.ndarray or type(other) is np.ndarray:
        return type(one) is type(other) and one.tobytes() == other.tobytes()
    # NaN is not equal to itself.
    return bool(one == other) or (type(one) is not bytes and repr(one) == repr(other))


def _differ(given: Array, after: Array) -> bool:
    """Say whether two like arrays certainly have other values. They stay on their devices."""
    if (given.shape, given.dtype, [*given.boxes]) != (after.shape, after.dtype, [*after.boxes]):
        return False
    if given.value is after.value or given.abstract or after.abstract:
        return False
    if given.storage is not None and given.storage == after.storage:
        return False
    make_readable([given, after])
    for box in (box for box in given.boxes if box.size):
        first = given.start_fingerprint(box)
        if first and (second := after.start_fingerprint(box)):
            if first() != second():
                return True
        elif any(
            given.get(part).tobytes() != after.get(part).tobytes()
            for part in box.split(_ELEMENTS_AT_ONCE)
        ):
            return True
    return False
