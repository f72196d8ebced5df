"""What one live object holds: items, attributes, slots, a closure, the position of an iterator.

Looking must change nothing. So attributes are read from where they are stored, past any property.
"""

import functools
import gc
import io
import operator
import sys
import sysconfig
import types
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

import relume
from relume.plugin import Array, Branch, Stage, describe
from relume_tools._work.rehearse.values import (
    Value,
    array_value,
    is_plain,
    plain_value,
    saved_tree,
    tree_digest,
)

_LONG = 1000
"""A container of more plain values than this gets one digest."""
_LOWEST_ADDRESS = 1 << 32
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")


class Label(NamedTuple):
    """One step of a path.

    `internal` is a private attribute of one of a framework's own classes, `variable` belongs to a
    function, `local` to an iterator, and `bookkeeping` to a library's iterator or data set.
    """

    kind: Literal["item", "attribute", "internal", "variable", "local", "bookkeeping"]
    name: str


_UNNAMED = Label("item", "")


@dataclass(frozen=True)
class Reference:
    """A key that is an object, or may be the ID of one, and so differs from run to run."""

    identity: int
    otherwise: Label


Part = tuple[Label | Reference, object]


@dataclass(frozen=True)
class Contents:
    """An object's own value, if it has one, and the objects that it holds."""

    value: Value | None = None
    parts: Sequence[Part] = ()
    is_plain: bool = False


def contents_of(value: Any) -> Contents:
    kind = type(value)
    if kind is Value:
        return Contents(value, is_plain=True)
    if is_plain(value):
        return Contents(plain_value(value), is_plain=True)
    if kind is relume.Leaf:
        return Contents(array_value(value.array) if value.array else None)
    if issubclass(kind, dict | list | tuple | deque | set | frozenset):
        return _of_container(value)
    if issubclass(kind, (type, types.ModuleType, weakref.ref, *weakref.ProxyTypes, relume.Run)):
        return Contents()
    if issubclass(kind, np.ndarray):
        return _of_ndarray(value)
    if issubclass(kind, types.FunctionType | types.MethodType | functools.partial):
        return Contents(parts=_of_function(value))
    if kind is types.BuiltinMethodType or kind is types.MethodWrapperType:
        return Contents(parts=[(Label("attribute", "__self__"), value.__self__)])
    if kind is types.GeneratorType:
        return Contents(parts=_of_generator(value))
    if _package(kind) in ("builtins", "itertools", "collections") and hasattr(kind, "__next__"):
        return _of_iterator(value)
    if issubclass(kind, io.IOBase):
        return _of_file(value)
    return _of_object(value)


def is_users(code: types.CodeType) -> bool:
    """Say whether code is neither Python's nor an installed library's."""
    return not _is_installed(code.co_filename)


def _is_installed(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) or "site-packages" in file or "dist-packages" in file


def _globals_used(code: types.CodeType, namespace: dict[str, Any]) -> dict[Label, object]:
    used = {Label("variable", name): namespace[name] for name in code.co_names if name in namespace}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            used |= _globals_used(constant, namespace)
    return used


def _of_container(container: Any) -> Contents:
    parts = [] if _package(type(container)) in _frameworks() else _attributes(container)
    if isinstance(container, dict):
        items = list(dict.items(container))
        if len(items) > _LONG and all(is_plain(key) and is_plain(part) for key, part in items):
            return Contents(_long_value(sorted(map(repr, items))), parts)
        labelled = [(_key(key, index), part) for index, (key, part) in enumerate(items)]
        return Contents(parts=[*labelled, *parts])
    values = list(container)
    if isinstance(container, set | frozenset):
        members = sorted(repr(member) for member in values if _is_plain_key(member))
        return Contents(_long_value(members) if members else None, parts)
    if len(values) > _LONG and all(map(_is_plain_key, values)):
        return Contents(_long_value(values), parts)
    if len(values) > _LONG:
        # Such as a data set in memory, which would take minutes to survey at each look.
        ends = [*values[: _LONG // 2], *values[-_LONG // 2 :]]
        return Contents(plain_value(len(values)), [(_UNNAMED, ends), *parts])
    if names := getattr(type(container), "_fields", None):
        labels = [Label("attribute", name) for name in names]
    else:
        labels = [Label("item", f"[{index}]") for index in range(len(values))]
    return Contents(parts=[*zip(labels, values, strict=False), *parts])


def _long_value(values: list[Any]) -> Value:
    return Value(plain_value(values).digest, f"{len(values)} values")


def _is_plain_key(key: object) -> bool:
    return is_plain(key) or (type(key) in (tuple, list) and all(map(_is_plain_key, key)))  # type: ignore[call-overload]


def _key(key: object, index: int) -> Label | Reference:
    if isinstance(key, str) and key.replace(".", "_").replace("_", "a").isalnum():
        return Label("item", key)
    if not _is_plain_key(key):
        return Reference(id(key), Label("item", f"[key {index}]"))
    label = Label("item", f"[{key!r}]")
    return Reference(key, label) if type(key) is int and key > _LOWEST_ADDRESS else label


def _of_ndarray(array: Any) -> Contents:
    if array.dtype.hasobject:
        return Contents(parts=[(_UNNAMED, array.tolist())])
    if isinstance(array, np.memmap) and array.mode == "r":
        # A data set, perhaps of terabytes, which training cannot have changed.
        return Contents()
    numbers = np.asarray(array)
    if not isinstance(described := describe(numbers), Array):
        described = describe(np.frombuffer(numbers.tobytes(), np.uint8))
    assert isinstance(described, Array)
    return Contents(array_value(described))


def _of_function(function: Any) -> list[Part]:
    if isinstance(function, types.MethodType):
        return [(Label("item", "__self__"), function.__self__), (_UNNAMED, function.__func__)]
    if isinstance(function, functools.partial):
        names = ("func", "args", "keywords")
        return [(Label("attribute", name), getattr(function, name)) for name in names]
    code, attributes = function.__code__, dict(vars(function))
    if str(function.__globals__.get("__name__")).partition(".")[0] in _frameworks():
        return _wrapped(attributes)
    variables: dict[Label, object] = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            variables[Label("variable", name)] = cell.cell_contents
    if is_users(code):
        variables |= _globals_used(code, function.__globals__)
        variables[Label("attribute", "__defaults__")] = function.__defaults__
    return [*variables.items(), *_attributes(function)]


def _wrapped(attributes: dict[str, Any]) -> list[Part]:
    """Of a compiled or cached function, only the function inside can hold the run's state."""
    return [(_UNNAMED, attributes["__wrapped__"])] if "__wrapped__" in attributes else []


def _of_generator(generator: Any) -> list[Part]:
    if generator.gi_frame is None:
        return [(Label("local", "finished"), True)]
    variables = dict(generator.gi_frame.f_locals)
    # The iterators of its loops have no names.
    loops = [part for part in gc.get_referents(generator) if hasattr(type(part), "__next__")]
    variables |= {f"[loop {index}]": loop for index, loop in enumerate(loops)}
    kind: Any = "local" if is_users(generator.gi_code) else "bookkeeping"
    return [(Label(kind, name), value) for name, value in variables.items()]


def _of_iterator(iterator: Any) -> Contents:
    if (left := operator.length_hint(iterator, -1)) >= 0:
        return Contents(Value(str(left), f"{left} items left"))
    try:
        _, *position = iterator.__reduce__()
    except TypeError:
        position = gc.get_referents(iterator)
    return Contents(parts=[(Label("local", "position"), position)])


def _of_file(file: Any) -> Contents:
    with suppress(OSError, ValueError):  # It is closed, or cannot tell.
        if file.readable() and not file.writable():
            return Contents(Value(str(file.tell()), f"at byte {file.tell()}"))
    return Contents()


def _of_object(value: Any) -> Contents:
    kind, package = type(value), _package(type(value))
    try:
        described = describe(value)
        if isinstance(described, Array):
            return Contents(array_value(described), _beside_values(value))
        if isinstance(described, Branch) and described.stage is Stage.RANDOM:
            if kind is relume.RNG:
                return Contents()
            return Contents(Value(tree_digest(saved_tree(value)), "a generator", "generator"))
        if isinstance(described, Branch) and hasattr(kind, "grad"):
            whole = Value(tree_digest(saved_tree(value)), kind.__name__, "array")
            return Contents(whole, _beside_values(value))
    except relume.Error:
        # What relume cannot store may still be looked into.
        described = None
    if described is None and callable(value) and (inner := _wrapped(_stored(value))):
        return Contents(parts=inner)
    if described is None and package in sys.stdlib_module_names and package != "__main__":
        # Loggers, locks, threads and queues belong to the process, and not to the run.
        is_container = package in ("collections", "types")
        return Contents(parts=_attributes(value) if is_container else ())
    parts = _attributes(value)
    if described is None and package in _frameworks() and not hasattr(kind, "__next__"):
        # Behind the private attributes of a framework's machinery lie its graphs and devices.
        parts = [(label, part) for label, part in parts if label.kind != "internal"]
    is_model = isinstance(described, Branch) and described.stage is Stage.MODEL
    if _is_librarys_iterable(kind) and not (is_model and callable(value)):
        parts = [(Label("bookkeeping", label.name), part) for label, part in parts]
    return Contents(parts=parts)


def _is_librarys_iterable(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return _is_installed(file) and (hasattr(kind, "__iter__") or hasattr(kind, "__next__"))


def _beside_values(array: Any) -> list[Part]:
    """Give a tensor's gradient, and the public attributes that have been set on it."""
    if not hasattr(type(array), "grad"):
        return []
    parts = {"grad": array.grad} | vars(array)
    public = {name: part for name, part in parts.items() if not name.startswith("_")}
    return [(Label("attribute", name), part) for name, part in public.items() if part is not None]


def _attributes(value: object) -> list[tuple[Label, object]]:
    is_frameworks = _package(type(value)) in _frameworks()
    parts: list[tuple[Label, object]] = []
    for name, part in sorted(_stored(value).items()):
        if name.endswith("hooks") and isinstance(part, dict):
            # The keys count the hooks of the whole process.
            part = list(part.values())
        is_internal = is_frameworks and name.startswith("_")
        parts.append((Label("internal" if is_internal else "attribute", name), part))
    return parts


def _stored(value: object) -> dict[str, Any]:
    """Give what is in an object's `__dict__` and in its slots."""
    stored = {}
    with suppress(AttributeError, TypeError):
        stored = {str(k): v for k, v in object.__getattribute__(value, "__dict__").items()}
    for name, slot in _slots(type(value)):
        with suppress(AttributeError):
            stored[name] = slot.__get__(value)
    return stored


def _slots(kind: type) -> Iterator[tuple[str, Any]]:
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            for name, member in vars(base).items():
                if isinstance(member, types.MemberDescriptorType):
                    yield name, member


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


@functools.cache
def _frameworks() -> frozenset[str]:
    """Give the packages whose objects some backend describes."""
    specs = [spec for backend in relume.backends().values() for spec in backend.frameworks]
    return frozenset(name for spec in specs for name in spec.modules)
