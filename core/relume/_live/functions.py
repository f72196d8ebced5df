"""Notices state behind a function: in the object of a method, a closure, a partial or a global.

A function stays the target's, and what it refers to may be the whole program, so none of that is
saved. A save notes the values that the function's code names. A restore compares them at its end,
since another item of the state may bring them back.
"""

import inspect
import itertools
import operator
import random
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import prod
from types import CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from relume._contracts.reconstruction import Stage
from relume._data.copies import make_readable
from relume._data.errors import listing
from relume._data.leaf import Array
from relume._data.record import Fields
from relume._live.attributes import every_attribute
from relume._live.code import READING, is_installed, is_librarys, operands, with_methods
from relume._plugins.roles import Branch, Scope

Describe = Callable[[object], Array | Branch | None]

_NOTE = "behind_functions"
_DEPTH = 6
_ITEMS_SEARCHED = 64
_MAX_ELEMENTS = 1 << 16
"""A larger array is data, and would slow each save."""
_LONGEST_SHOWN = 40
_NUMBERS = (bool, int, float, np.bool_, np.integer, np.floating)
_OF_THE_PROCESS = re.compile(r"(^|_)(training|rank|world_size|device|time|pid|cached?)($|_)")
_GLOBAL_GENERATORS = {id(getattr(f, "__self__", f)) for f in (random.seed, np.random.rand)}


def watching_functions(branch: Branch, holder: object, describe: Describe) -> Branch:
    """Give a branch that does what its `functions` asks for."""
    attributes = branch.functions
    assert attributes
    saved: Any = None
    warn: Callable[[str], None]

    def read() -> dict[str, str]:
        return _Search(holder, describe).behind(attributes())

    def content(scope: Scope) -> object:
        nonlocal saved, warn
        fields = branch.content(scope)
        if scope.restoring:
            saved, warn = (getattr(scope.saved, "notes", None) or {}).get(_NOTE), scope.warn
        elif type(fields) is Fields and (found := read()):
            fields.notes = {**(fields.notes or {}), _NOTE: found}
        return fields

    def confirm() -> None:
        if branch.confirm:
            branch.confirm()
        changes = [
            f"{name} was {ascii(saved[name])[1:-1]}, and is {now}"
            for name, now in (read() if isinstance(saved, dict) else {}).items()
            if saved.get(name, now) != now
        ]
        if changes:
            warn(
                f"its functions read values that are in no checkpoint: {listing(changes, 5)}; if "
                "they are state, hold them in an object that is in the state too"
            )

    return replace(branch, content=content, confirm=confirm, functions=None)


class _Search:
    """One search behind the functions of one holder. It follows only what their code names."""

    def __init__(self, holder: object, describe: Describe) -> None:
        self._describe = describe
        self._holder = holder
        self._met: dict[tuple[int, frozenset[str]], object] = {}
        self._found: dict[str, str] = {}

    def behind(self, attributes: Mapping[str, object]) -> dict[str, str]:
        for name, held in attributes.items():
            for path, function in _functions_in(name, held):
                # None of this is in the state, so it must not fail the call.
                with suppress(Exception):
                    self._visit(path, function, frozenset(), _DEPTH)
        return self._found

    def _visit(self, path: str, value: Any, names: frozenset[str], depth: int) -> None:
        if value is self._holder or id(value) in _GLOBAL_GENERATORS:
            return
        if isinstance(value, type | ModuleType):
            return
        is_by_key = isinstance(value, dict) and not names.isdisjoint(value)
        if not is_by_key and (text := self._text(value)):
            self._found[path] = text
        elif depth and (id(value), names) not in self._met and not self._is_an_item(value):
            self._met[id(value), names] = value
            names = _names_for(value, names)
            for name, part in _parts(value, names):
                if not _OF_THE_PROCESS.search(name):
                    self._visit(f"{path}.{name}" if name else path, part, names, depth - 1)

    def _is_an_item(self, value: object) -> bool:
        """A model or an optimizer answers for itself, where it is in the state."""
        return not isinstance(value, (dict, list, tuple, partial)) and bool(self._describe(value))

    def _text(self, value: Any) -> str | None:
        """Give what tells a value from others, in every process alike. None if it has parts."""
        if _is_plain(value):
            text = ascii(sorted(value, key=repr) if isinstance(value, set) else value)
            # The user has not handed these values over, and a string may be an access token.
            is_shown = len(text) <= _LONGEST_SHOWN and "'" not in text
            return text if is_shown else _checksum("values", text.encode())
        if isinstance(value, np.ndarray):
            is_read = value.size <= _MAX_ELEMENTS and not value.dtype.hasobject
            return _checksum("an array", value.tobytes()) if is_read else None
        if isinstance(value, itertools.count):
            return repr(value)
        if type(value).__module__ == "builtins" and hasattr(value, "__length_hint__"):
            return f"an iterator with {operator.length_hint(value)} items left"
        if (state := _state_of_generator(value)) is not None:
            with np.printoptions(threshold=_MAX_ELEMENTS):
                return _checksum("a generator", repr(state).encode())
        return None if callable(value) else self._text_by_framework(value)

    def _text_by_framework(self, value: Any) -> str | None:
        array = self._describe(value)
        if isinstance(array, Branch) and array.stage is Stage.RANDOM:
            array = self._describe(value.get_state()) if hasattr(value, "get_state") else None
        if not isinstance(array, Array) or array.abstract or array.distributed:
            return None
        if array.role == "parameter" or not 0 < prod(array.shape) <= _MAX_ELEMENTS:
            return None
        make_readable([array])
        return _checksum("an array", b"".join(array.get(box).tobytes() for box in array.boxes))


def _functions_in(name: str, held: object) -> Iterator[tuple[str, object]]:
    if inspect.isroutine(held) or isinstance(held, partial):
        yield name, held
    elif isinstance(held, dict | list | tuple):
        # By position, since the keys of a dict of hooks count those of the whole process.
        items = held.values() if isinstance(held, dict) else held
        for index, item in enumerate(itertools.islice(items, _ITEMS_SEARCHED)):
            if callable(item):
                yield from _functions_in(f"{name}.{index}", item)


def _parts(value: Any, names: frozenset[str]) -> Iterator[tuple[str, object]]:
    """Give what a value holds, as far as code that uses these names can reach it."""
    if isinstance(value, partial):
        bound = [*enumerate(value.args), *value.keywords.items()]
        yield "", value.func
        yield from ((str(key), part) for key, part in bound if not _is_constant(part))
    elif isinstance(value, FunctionType):
        yield from _variables(value)
    elif inspect.isroutine(value):
        yield from (("", getattr(value, n)) for n in ("__self__", "__func__") if hasattr(value, n))
    elif isinstance(value, GeneratorType):
        yield from value.gi_frame.f_locals.items() if value.gi_frame else ()
    elif isinstance(value, dict):
        yield from ((key, value[key]) for key in sorted(names) if key in value)
    elif isinstance(value, list | tuple | deque):
        items = itertools.islice(value, _ITEMS_SEARCHED)
        yield from ((str(index), item) for index, item in enumerate(items))
    yield from ((name, part) for name, part in every_attribute(value) if name in names)


def _variables(function: FunctionType) -> Iterator[tuple[str, object]]:
    """Of a library's function, give only what it wraps and the variables that it assigns."""
    code, is_own = function.__code__, not is_librarys(function)
    wanted = operands(code, "LOAD_DEREF" if is_own else "STORE_DEREF", only_read=True)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if name in wanted:
            with suppress(ValueError):  # The variable has no value yet.
                yield name, cell.cell_contents
    if "__wrapped__" in vars(function):
        yield "", vars(function)["__wrapped__"]
    if is_own:
        used = sorted(operands(code, "LOAD_GLOBAL", only_read=True) & function.__globals__.keys())
        yield from ((name, function.__globals__[name]) for name in used)
        defaults = enumerate(function.__defaults__ or ())
        yield from ((f"default{n}", part) for n, part in defaults if not _is_constant(part))


def _names_for(value: Any, known: frozenset[str]) -> frozenset[str]:
    """Add to the names in use those of a function, or of an object's methods that they call."""
    if isinstance(value, partial):
        return _names_for(value.func, known)
    if isinstance(value, MethodType):
        return _names_for(value.__func__, known)
    if isinstance(value, FunctionType):
        function = inspect.unwrap(value)
        more, is_library = _read_by(function.__code__), is_librarys(function)
    else:
        kind: type = type(value)
        more = with_methods(kind, known | {"__call__"}, _read_by)
        is_library = is_installed(kind.__module__)
    # A library's private attributes are its machinery.
    return known | {name for name in more if not (is_library and name.startswith("_"))}


def _read_by(code: CodeType) -> frozenset[str]:
    """Give the attributes and the keys that code may read."""
    return operands(code, *READING, "LOAD_CONST", only_read=True)


def _is_plain(value: object) -> bool:
    """Text counts only if it is a name, since paths and labels differ from job to job."""
    if type(value) in (list, tuple, deque, set) or isinstance(value, dict):
        items: Any = value.items() if isinstance(value, dict) else value
        return len(items) <= _MAX_ELEMENTS and all(map(_is_plain, items))
    is_name = type(value) is str and value.isidentifier()
    return is_name or value is None or isinstance(value, _NUMBERS)


def _is_constant(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return value is None or isinstance(value, (str, *_NUMBERS))


def _state_of_generator(value: object) -> object:
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    return value.getstate() if type(value) is random.Random else None


def _checksum(what: str, data: bytes) -> str:
    return f"{what} with the checksum {xxh3_64_hexdigest(data)[:8]}"
