"""What a function's code names, and whether it is the program's own or a library's."""

import dis
import inspect
import sys
import sysconfig
from collections.abc import Callable
from functools import cache, lru_cache
from types import CodeType, FunctionType

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
READING = ("LOAD_ATTR", "LOAD_METHOD")
GROWING = frozenset({"append", "appendleft", "extend"})


@cache
def is_installed(module: str) -> bool:
    if module == "__main__" or module not in sys.modules:
        return False
    file = getattr(sys.modules[module], "__file__", None)
    return not file or file.startswith(_STANDARD_LIBRARY) or "-packages" in file


def is_librarys(function: FunctionType) -> bool:
    return is_installed(str(function.__globals__.get("__name__")))


@lru_cache(1024)
def operands(code: CodeType, *operations: str, only_read: bool = False) -> frozenset[str]:
    """Give the names and texts on which code, or code within it, does these operations.

    With `only_read`, a container that is fetched just to be added to, as a log is, does not count.
    """
    steps = [*dis.get_instructions(code)]
    found = {
        step.argval
        for place, step in enumerate(steps)
        if step.opname in operations and type(step.argval) is str
        if not (only_read and _adds_to_it(steps[place + 1 : place + 3]))
    }
    inner = [each for each in code.co_consts if type(each) is CodeType]
    return frozenset(found.union(*(operands(c, *operations, only_read=only_read) for c in inner)))


def _adds_to_it(following: list[dis.Instruction]) -> bool:
    grows = any(step.opname in READING and step.argval in GROWING for step in following[:1])
    return grows or any(step.opname == "STORE_SUBSCR" for step in following[1:])


def methods_of(kind: type) -> list[tuple[str, FunctionType]]:
    """Give a class's methods and properties by name, with those that they override."""
    members = [(name, member) for base in kind.__mro__ for name, member in vars(base).items()]
    getters = [(name, each.fget if type(each) is property else each) for name, each in members]
    found = [(name, inspect.unwrap(each)) for name, each in getters if type(each) is FunctionType]
    return [(name, function) for name, function in found if type(function) is FunctionType]


@lru_cache(1024)
def with_methods(
    kind: type, names: frozenset[str], names_in: Callable[[CodeType], frozenset[str]]
) -> frozenset[str]:
    """Add to some names those in the methods that they lead to, however indirectly."""
    methods = [function.__code__ for name, function in methods_of(kind) if name in names]
    more = names.union(*map(names_in, methods))
    return names if more == names else with_methods(kind, more, names_in)
