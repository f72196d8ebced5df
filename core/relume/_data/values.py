"""Which Python values and containers a saved tree is made of, and the limits on its size."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from copy import copy
from operator import is_
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from relume._data.dtypes import name_of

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


def is_atom(value: object) -> bool:
    """Say whether this is a plain value with no parts. Arrays of text and dates count."""
    if type(value) is np.ndarray:
        return name_of(value.dtype) is None and not value.dtype.hasobject
    if type(value) in IMMUTABLE or type(value) is bytearray:
        return True
    return isinstance(value, np.generic) and type(value).__module__ == "ml_dtypes"


def is_plain(value: Any) -> bool:
    """Say whether this is made of plain values and built-in containers alone."""
    if type(value) not in CONTAINERS:
        return is_atom(value)
    return all(map(is_plain, value)) and (
        type(value) not in MAPPINGS or all(map(is_plain, value.values()))
    )


def entries(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, dict) else enumerate(container)


def refill(container: Any, children: dict[Any, Any]) -> Any:
    """Give the container exactly these children: in place, or as a new one if it is immutable."""
    if isinstance(container, tuple | frozenset):
        same = len(container) == len(children) and all(map(is_, container, children.values()))
        return container if same else type(container)(children.values())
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
