"""What live objects hold, read through the kit and never through the backend under test."""

from collections import deque
from collections.abc import Collection
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from relume_conformance._harness.compare import difference, require, same

_DEEPEST = 14


class Seen(NamedTuple):
    """One array, one number, or the class of an object that holds some."""

    value: Any
    kind: str
    """`native` or `NumPy` for an array, and else `number` or `holder`."""
    is_private: bool


Survey = dict[str, Seen]
"""By a path such as `optimizer.state[model.weight]['step']`."""


def survey(kit: Any, objects: dict[str, Any]) -> Survey:
    """Look breadth first, so that a parameter is named by its model before it is met as a key."""
    sample = np.zeros(1, np.float32)
    natives = tuple(type(kit.array(sample, place)) for place in range(kit.places))
    found: Survey = {}
    names: dict[int, str] = {}
    for name, root in objects.items():
        waiting = deque([(name, root, False, 0)])
        while waiting:
            path, value, is_private, depth = waiting.popleft()
            is_new = id(value) not in names
            names.setdefault(id(value), path)
            if isinstance(value, np.ndarray):
                found[path] = Seen(value.copy(), "NumPy", is_private)
            elif isinstance(value, natives):
                found[path] = Seen(np.array(kit.values(value)), "native", is_private)
            elif isinstance(value, int | float | np.generic):
                found[path] = Seen(value, "number", is_private)
            elif (is_new or type(value) is tuple) and depth < _DEEPEST:
                found[path] = Seen(type(value).__name__, "holder", is_private)
                for label, part in _parts(value, names):
                    hidden = is_private or label.startswith("._")
                    waiting.append((path + label, part, hidden, depth + 1))
    return found


def _parts(value: Any, names: dict[int, str]) -> list[tuple[str, Any]]:
    if isinstance(value, type | ModuleType | FunctionType):
        return []
    parts = []
    if isinstance(value, dict):
        for index, (key, part) in enumerate(value.items()):
            is_plain = isinstance(key, str | int | tuple)
            parts.append((f"[{repr(key) if is_plain else names.get(id(key), index)}]", part))
    elif isinstance(value, list | tuple | deque):
        parts += [(f"[{index}]", part) for index, part in enumerate(value)]
    attributes = dict(getattr(value, "__dict__", {}))
    for kind in type(value).__mro__:
        slots = vars(kind).get("__slots__", ())
        attributes |= {n: getattr(value, n, None) for n in slots if not n.startswith("__")}
    parts += [(f".{name}", part) for name, part in attributes.items()]
    return sorted(parts, key=lambda entry: entry[0])


def agreeing(one: Survey, other: Survey) -> set[str]:
    return {path for path in one if path in other and not difference(one[path], other[path])}


def arrays_in(found: Survey) -> set[str]:
    return {path for path, seen in found.items() if seen.kind in ("native", "NumPy")}


def require_alike(expected: Survey, found: Survey, paths: Collection[str], when: str) -> None:
    for path in expected:
        if path in paths:
            require(path in found, f"{when}, the live objects lack {path}")
            kinds = expected[path].kind, found[path].kind
            require(len(set(kinds)) == 1, f"{when}, {path} is {kinds[1]} and not {kinds[0]}")
            same(expected[path].value, found[path].value, f"{when}, the live {path}")
