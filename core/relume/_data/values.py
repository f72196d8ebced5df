"""Which Python values and containers a saved tree is made of, and the limits on its size."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from copy import copy
from itertools import islice
from operator import is_
from pathlib import Path, PurePosixPath
from types import BuiltinFunctionType
from typing import Any

import numpy as np

from relume._data.dtypes import name_of
from relume._data.literals import has_literal

MAX_DEPTH = 100
MAX_LEAVES = 1_000_000
MAX_VALUES = 50_000_000

IMMUTABLE = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type(Path()), PurePosixPath}
    | {*np.sctypeDict.values()} - {np.void, np.object_}
)
MAPPINGS = frozenset({dict, OrderedDict, Counter, defaultdict})
SEQUENCES = frozenset({list, tuple, deque})
SETS = frozenset({set, frozenset})
CONTAINERS = MAPPINGS | SEQUENCES | SETS
COLLECTIONS = (dict, list, tuple, deque)
"""The containers whose items have keys or places, for `isinstance`."""

_SMALL = IMMUTABLE - {bytes}
_DICT_METHODS = (dict.clear, dict.__setitem__)


def is_atom(value: object) -> bool:
    """Say whether this is a plain value with no parts. Arrays of text and dates count."""
    if type(value) is np.ndarray:
        return name_of(value.dtype) is None and not value.dtype.hasobject and value.itemsize > 0
    if type(value) in IMMUTABLE or type(value) is bytearray or has_literal(value):
        return True
    return isinstance(value, np.generic) and type(value).__module__ == "ml_dtypes"


def is_plain(value: Any) -> bool:
    """Say whether this is made of plain values and built-in containers alone."""
    if type(value) not in CONTAINERS:
        return is_atom(value)
    return all(map(is_plain, value)) and (
        type(value) not in MAPPINGS or all(map(is_plain, value.values()))
    )


def holds(value: Any, is_wanted: Callable[[Any], bool]) -> bool:
    """Say whether a plain value is, or has among its items, a wanted array or string of bytes."""
    if type(value) not in MAPPINGS and type(value) not in SEQUENCES:
        return is_wanted(value)
    parts = value.values() if type(value) in MAPPINGS else value
    return not _SMALL.issuperset(map(type, parts)) and any(holds(p, is_wanted) for p in parts)


def is_empty(value: object) -> bool:
    return value is None or (isinstance(value, dict | list | tuple) and not value)


def entries(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, dict) else enumerate(container)


def built_in(container: Any, children: dict[Any, Any]) -> Any:
    """Put children in the built-in container that this one is, or derives from."""
    if isinstance(container, defaultdict):
        return defaultdict(container.default_factory, children)
    if isinstance(container, Counter):
        return Counter(children)
    if isinstance(container, OrderedDict):
        return OrderedDict(children)
    if isinstance(container, dict):
        return children
    if isinstance(container, deque):
        return deque(children.values(), container.maxlen)
    if isinstance(container, tuple):
        return tuple(children.values())
    return list(children.values())


def refill(container: Any, children: dict[Any, Any]) -> Any:
    """Give the container exactly these children: in place, or as a new one if it is immutable."""
    if isinstance(container, tuple | frozenset):
        same = len(container) == len(children) and all(map(is_, container, children.values()))
        return container if same else _new_like(container, children)
    if type(container) not in CONTAINERS and not _can_change(container, children):
        return _new_like(container, children)
    container.clear()
    if isinstance(container, dict):
        for key, child in children.items():
            container[key] = child
    elif isinstance(container, set):
        container.update(children.values())
    else:
        container.extend(children.values())
    return container


def remake(container: Any, children: dict[Any, Any]) -> Any:
    """Give a new container like this one, with these children."""
    return children if type(container) is dict else refill(copy(container), children)


def shallow_copy(value: Any) -> Any:
    """`copy` fills a container through its own methods, which a frozen subclass refuses."""
    try:
        return copy(value)
    except Exception:
        if not isinstance(value, dict | list):
            raise
        return _new_like(value, dict(entries(value)))


def _can_change(container: Any, children: dict[Any, Any]) -> bool:
    """Try a subclass that is about to be refilled. A frozen one raises an error of its choice."""
    kind = type(container)
    is_as_dict = isinstance(container, dict) and (kind.clear, kind.__setitem__) == _DICT_METHODS
    if is_as_dict or not isinstance(container, dict | list):
        return True
    try:
        # This comes first, so that one which forbids only assignment is not left empty.
        for key, child in islice(entries(container), 1):
            container[key] = child
        container.clear()
        if isinstance(container, dict):
            for key, child in islice(children.items(), 1):
                container[key] = child
    except Exception:
        return False
    return True


def _new_like(container: Any, children: dict[Any, Any]) -> Any:
    """Make an immutable container anew, whatever its own constructor takes."""
    kind = type(container)
    if isinstance(container, dict):
        base = OrderedDict if isinstance(container, OrderedDict) else dict
        made = base.__new__(kind)
        for key, child in children.items():
            base.__setitem__(made, key, child)
    elif isinstance(container, list):
        made = list.__new__(kind)
        list.extend(made, children.values())
    else:
        sequence: Any = tuple if isinstance(container, tuple) else frozenset
        # A class that is written in C, such as `torch.Size`, may be made only by its own `__new__`.
        is_native = isinstance(kind.__new__, BuiltinFunctionType)
        made = (kind if is_native else sequence).__new__(kind, list(children.values()))
    if kind.__dictoffset__ and vars(container) is not container:
        vars(made).update(vars(container))
    return made
