"""Tells an object's settings from its state, by which of its class's methods assign them."""

import dis
import inspect
import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain, pairwise
from types import CodeType

from relume_torch._framework.classes import is_installed, package_of

_SETTING_UP = {"__init__", "__post_init__", "__setstate__", "load_state_dict"}
_TRAINERS_LOAD = "on_load_checkpoint"
"""A trainer calls this after the restore, so what it names does come back."""
_TRAINERS_HOOK = re.compile(r"_|on_|setup|configure_|.*_step$")
"""A trainer calls these again after a restore, or they are no part of the interface."""
_SWITCHING_MODE = {"train", "eval", "_apply", "to"}
_WRITING_TENSORS = {"data", "copy_", "fill_"}
_SEEDING = {"seed", "manual_seed", "setstate", "set_state"}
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
        carried.update(_called_with(code, _GROWING))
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


@cache
def assigned_anywhere(kind: type) -> frozenset[str]:
    return frozenset(name for _, code in _methods(kind) for name in _written(code))


@cache
def read_by_forward(kind: type) -> frozenset[str]:
    """Name the attributes and methods that a call of an object uses, however indirectly."""
    return _reached(kind, {"forward", "__call__"}, _read)


@cache
def named_by_own_state(kind: type) -> frozenset[str]:
    return _reached(kind, {"state_dict", "load_state_dict"}, _named)


@cache
def reseeded(kind: type) -> frozenset[str]:
    """Name the generators that a method other than the constructor seeds or sets."""
    methods = [code for name, code in _methods(kind, "torch") if name != "__init__"]
    return frozenset(name for code in methods for name in _called_with(code, _SEEDING))


@cache
def working_attributes(kind: type) -> frozenset[str]:
    """Name the attributes that an object assigns for its own ends, and so are no settings.

    That leaves out what only a setter or a switch assigns, such as `freeze()` or `anneal(step)`,
    and the flag that says that weights have been set from the first batch.
    """
    methods = [(name, code) for name, code in _methods(kind) if name not in _SETTING_UP]
    in_forward, working = read_by_forward(kind), set()
    for name, code in methods:
        written = _written(code)
        if name == _TRAINERS_LOAD:
            working |= _named(code)
        elif name in _SWITCHING_MODE:
            working |= written
        elif written and name in in_forward and not _is_setter(kind, name, code):
            called = [own for other, own in methods if other in _read(code)]
            sets_weights = any(_named(own) & _WRITING_TENSORS for own in (code, *called))
            working |= written - (_raised_flags(code) if sets_weights else set())
        elif written and not name.lstrip("_").startswith("set_"):
            is_switch = not is_installed(kind) and not _TRAINERS_HOOK.match(name)
            others = [own for _, own in methods if is_switch and own is not code]
            working |= written.difference(in_forward, *map(_read, others))
    return frozenset(working)


def _is_setter(kind: type, name: str, code: CodeType) -> bool:
    member = inspect.getattr_static(kind, name, None)
    return isinstance(member, property) and getattr(member.fset, "__code__", None) is code


def _raised_flags(code: CodeType) -> set[str]:
    """Name the attributes that code assigns True or False, as in `self.is_ready = True`."""
    steps = [*dis.get_instructions(code)]
    return {
        store.argval
        for value, store in zip(steps, steps[2:], strict=False)
        if store.opname == "STORE_ATTR" and type(value.argval) is bool
    }


def _reached(
    kind: type, first: set[str], names_in: Callable[[CodeType], set[str]]
) -> frozenset[str]:
    """Follow some methods to those that they name, and give all the names on the way."""
    methods, reached = [*_methods(kind, skipped_package="torch")], set(first)
    while more := set().union(*(names_in(c) for name, c in methods if name in reached)) - reached:
        reached |= more
    return frozenset(reached)


def _named(code: CodeType) -> set[str]:
    return {name for name, _ in _accesses(code)}


def _written(code: CodeType) -> set[str]:
    return {name for name, is_write in _accesses(code) if is_write}


def _read(code: CodeType) -> set[str]:
    return {name for name, is_write in _accesses(code) if not is_write}


def _methods(kind: type, skipped_package: str = "") -> Iterator[tuple[str, CodeType]]:
    for base in kind.__mro__:
        if package_of(base) == skipped_package:
            continue
        for name, member in vars(base).items():
            functions = (member.fget, member.fset) if isinstance(member, property) else (member,)
            for function in filter(inspect.isfunction, functions):
                if inspect.isfunction(own := inspect.unwrap(function)):
                    yield name, own.__code__


def _called_with(code: CodeType, methods: set[str]) -> Iterator[str]:
    """Name the attributes on which code calls one of these methods."""
    for first, second in pairwise(dis.get_instructions(code)):
        is_call = second.opname in ("LOAD_ATTR", "LOAD_METHOD") and second.argval in methods
        if is_call and first.opname == "LOAD_ATTR":
            yield first.argval


@cache
def _accesses(code: CodeType) -> list[tuple[str, bool]]:
    """Give each attribute that code names, in order, and whether it is assigned there."""
    accesses = [
        (instruction.argval, instruction.opname == "STORE_ATTR")
        for instruction in dis.get_instructions(code)
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
    ]
    inner = [_accesses(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*accesses, *chain.from_iterable(inner)]
