"""Tells an object's settings from its state, by which of its class's methods assign them."""

import dis
import inspect
from collections.abc import Iterator
from functools import cache
from types import CodeType

_SETTING_UP = {"__init__", "__post_init__", "__setstate__", "load_state_dict"}


@cache
def constructor_arguments(kind: type) -> frozenset[str]:
    constructors = [code for name, code in _methods(kind) if name == "__init__"]
    return frozenset(name for code in constructors for name in inspect.getargs(code).args)


@cache
def assigned_in_use(kind: type) -> frozenset[str]:
    """Name the attributes that a method assigns, other than while it builds or loads the object."""
    return frozenset(
        attribute
        for name, code in _methods(kind)
        if name not in _SETTING_UP
        for attribute, is_write in _accesses(code)
        if is_write
    )


@cache
def carried_by_forward(kind: type) -> frozenset[str]:
    """Name the attributes that `forward` reads and then assigns, as `self.calls += 1` does."""
    carried = set()
    for name, code in _methods(kind):
        starts_with_write: dict[str, bool] = {}
        for attribute, is_write in _accesses(code) if name == "forward" else ():
            if not starts_with_write.setdefault(attribute, is_write) and is_write:
                carried.add(attribute)
    return frozenset(carried)


@cache
def left_by_forward(kind: type) -> frozenset[str]:
    """Name the attributes that `forward` assigns and no method reads, such as an attention map."""
    assigned, read = set(), set()
    for name, code in _methods(kind):
        for attribute, is_write in _accesses(code):
            if not is_write:
                read.add(attribute)
            elif name == "forward":
                assigned.add(attribute)
    return frozenset(assigned - read)


def _methods(kind: type) -> Iterator[tuple[str, CodeType]]:
    for base in kind.__mro__:
        for name, member in vars(base).items():
            functions = (member.fget, member.fset) if isinstance(member, property) else (member,)
            for function in filter(inspect.isfunction, functions):
                if inspect.isfunction(own := inspect.unwrap(function)):
                    yield name, own.__code__


def _accesses(code: CodeType) -> Iterator[tuple[str, bool]]:
    """Give each attribute that code names, in order, and whether it is assigned there."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_ATTR", "STORE_ATTR"):
            yield instruction.argval, instruction.opname == "STORE_ATTR"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _accesses(constant)
