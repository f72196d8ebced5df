"""Finds the state that an object of the program's own leaves out of its `state_dict`.

It is judged by the class's code: a method changes the attribute from what it was, or draws from it,
and neither the method that gives the state nor the one that loads it names the attribute.
"""

import dis
import random
import re
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType

import numpy as np

from relume._live.attributes import attributes_of
from relume._live.code import GROWING, READING, is_librarys, methods_of, operands, with_methods

_BUILDING = {"__init__", "__post_init__", "__setstate__"}
_BY_ANY_NAME = {"__dict__", "vars", "getattr", "setattr", "asdict", "fields", "dumps", "deepcopy"}
_SEEDING = {"seed", "manual_seed"}
_NO_STATE = re.compile(r"time|elapsed|seconds|cache")


def left_out(value: object, getter: str, setter: str) -> dict[str, object]:
    kind: type = type(value)
    changed, used = _candidates(kind, getter, setter)
    return {
        name: held
        for name, held in (attributes_of(value) if used else {}).items()
        if (name in changed and _has_begun(held)) or (name in used and _is_generator(held))
    }


@lru_cache(1024)
def _candidates(kind: type, getter: str, setter: str) -> tuple[set[str], set[str]]:
    """Of the attributes that the two methods do not name, give those changed and those used."""
    named = with_methods(kind, frozenset({getter, setter}), _named_in)
    uses: dict[str, set[str]] = {"change": set(), "read": set(), "seed": set()}
    if named.isdisjoint(_BY_ANY_NAME) and getter in dict(methods_of(kind)):
        for method, function in methods_of(kind):
            if method not in _BUILDING and not is_librarys(function):
                for use, name in _uses(function.__code__):
                    if name not in named and not _NO_STATE.search(name):
                        uses[use].add(name)
    return uses["change"], uses["read"] - uses["seed"]


def _named_in(code: CodeType) -> frozenset[str]:
    return operands(code, *READING, "STORE_ATTR", "LOAD_CONST", "LOAD_GLOBAL")


def _uses(code: CodeType) -> Iterator[tuple[str, str]]:
    """One that is assigned before it is read is scratch, and one compared with None is a cache."""
    read, assigned = set(), set()
    for step, after in pairwise(dis.get_instructions(code)):
        name = step.argval
        if step.opname == "STORE_ATTR":
            assigned.add(name)
            if name in read:
                yield "change", name
        elif step.opname == "LOAD_ATTR" and name not in assigned and "NONE" not in after.opname:
            read.add(name)
            yield "read", name
            if after.opname in READING and after.argval in GROWING | _SEEDING:
                yield "change" if after.argval in GROWING else "seed", name


def _has_begun(held: object) -> bool:
    if type(held) in (int, float, list, deque) or isinstance(held, np.number):
        return bool(held)
    return hasattr(held, "shape") and hasattr(held, "dtype")


def _is_generator(held: object) -> bool:
    if isinstance(held, np.random.Generator | np.random.RandomState) or type(held) is random.Random:
        return True
    return hasattr(type(held), "manual_seed")
