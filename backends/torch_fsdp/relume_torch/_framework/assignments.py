"""Tells an object's settings from its state, by which of its class's methods assign them."""

import dis
import inspect
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from types import CodeType

from relume_torch._framework.classes import package_of

_SETTING_UP = {"__init__", "__post_init__", "__setstate__", "load_state_dict"}
_TRAINERS_LOAD = "on_load_checkpoint"
"""A trainer calls this after the restore, so what it names does come back."""
_GROWING = {"append", "appendleft", "extend", "add"}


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
def carried_over(kind: type) -> frozenset[str]:
    """Name the attributes in which one call leaves something for a later one.

    A method reads such a one before it assigns it, as in `self.calls += 1`; or it adds to it, as
    in `self.losses.append(x)`; or it assigns what `forward` reads first, as a setter does.
    """
    carried: set[str] = set()
    assigned: set[str] = set()
    inputs: set[str] = set()
    loaded: set[str] = set()
    for name, code in _methods(kind, skipped_package="torch"):
        if name == _TRAINERS_LOAD:
            loaded.update(attribute for attribute, _ in _accesses(code))
        if name in _SETTING_UP:
            continue
        starts_with_write: dict[str, bool] = {}
        for attribute, is_write in _accesses(code):
            was_read = not starts_with_write.setdefault(attribute, is_write)
            if is_write:
                (carried if was_read else assigned).add(attribute)
            elif was_read and name == "forward":
                inputs.add(attribute)
        carried.update(_grown(code))
    return frozenset((carried | (assigned & inputs)) - loaded)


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


def _methods(kind: type, skipped_package: str = "") -> Iterator[tuple[str, CodeType]]:
    for base in kind.__mro__:
        if package_of(base) == skipped_package:
            continue
        for name, member in vars(base).items():
            functions = (member.fget, member.fset) if isinstance(member, property) else (member,)
            for function in filter(inspect.isfunction, functions):
                if inspect.isfunction(own := inspect.unwrap(function)):
                    yield name, own.__code__


def _grown(code: CodeType) -> Iterator[str]:
    for first, second in pairwise(dis.get_instructions(code)):
        is_call = second.opname in ("LOAD_ATTR", "LOAD_METHOD") and second.argval in _GROWING
        if is_call and first.opname == "LOAD_ATTR":
            yield first.argval


def _accesses(code: CodeType) -> Iterator[tuple[str, bool]]:
    """Give each attribute that code names, in order, and whether it is assigned there."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_ATTR", "STORE_ATTR"):
            yield instruction.argval, instruction.opname == "STORE_ATTR"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _accesses(constant)
