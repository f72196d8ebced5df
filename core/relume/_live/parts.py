"""Finds what an object holds, such as the generators among a dataset's transforms."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

from relume._live.attributes import every_attribute

_DEPTH = 8
"""Enough for a transform in a list, in a composition, in a dataset, in a subset, in a loader."""
_ITEMS_SEARCHED = 32
"""A longer container holds examples, and not transforms or datasets."""
_ELSEWHERE = frozenset({"_iterator", "trainer", "_trainer", "model"})
"""The names that lead away from the data."""
_EMPTY = (type(None), int, float, str, bytes, type, ModuleType)


def parts_of(value: object, name: str) -> dict[str, Any]:
    """Give a value and the objects near it, each under the shortest expression that leads there.

    It follows attributes, the first items of containers, and what functions are bound to. The
    global variables that a function names are listed, and not searched.

    Args:
        value: A dataset, a loader or the like.
        name: What the expressions call it.
    """
    level = {name: value}
    found, met = dict(level), {id(value)}
    for _ in range(_DEPTH):
        holders, level = level, {}
        for path, holder in holders.items():
            for step, part, is_searched in _held_by(holder):
                if id(part) not in met and not isinstance(part, _EMPTY):
                    met.add(id(part))
                    found[path + step] = part
                    if is_searched:
                        level[path + step] = part
    return found


def _held_by(holder: Any) -> Iterator[tuple[str, object, bool]]:
    """Give the step to each part, the part, and whether to search it in turn."""
    if isinstance(holder, dict | list | tuple):
        items = dict.items(holder) if isinstance(holder, dict) else enumerate(holder)
        for place, (key, part) in enumerate(islice(items, _ITEMS_SEARCHED)):
            # Another kind of key may be spelled with its address.
            yield f"[{key if isinstance(key, str | int) else place!r}]", part, True
    for name, part in _variables_of(holder):
        if name not in _ELSEWHERE and not str(name).startswith("__"):
            yield f".{name}", part, True
    if isinstance(holder, MethodType):
        yield ".__self__", holder.__self__, True
    for name, part in _globals_of(holder):
        yield f".{name}", part, False


def _variables_of(holder: object) -> Iterator[tuple[str, object]]:
    if isinstance(holder, FunctionType):
        yield "defaults", holder.__defaults__
        for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
            with suppress(ValueError):
                yield name, cell.cell_contents
    elif isinstance(holder, partial):
        yield from {"func": holder.func, "args": holder.args, "keywords": holder.keywords}.items()
    else:
        yield from every_attribute(holder)


def _globals_of(holder: object) -> Iterator[tuple[str, object]]:
    """Give those that a function names, or the methods by which an object gives data."""
    own = holder.__func__ if isinstance(holder, MethodType) else holder
    methods = (
        getattr(type(holder), name, None) for name in ("__getitem__", "__iter__", "__call__")
    )
    for function in filter(inspect.isfunction, (own, *methods)):
        for name in function.__code__.co_names:
            if name in function.__globals__:
                yield name, function.__globals__[name]
