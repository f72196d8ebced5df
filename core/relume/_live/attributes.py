"""What an object holds in its `__dict__` and its slots."""

import dataclasses
import inspect
import io
import logging
import re
import threading
import weakref
from collections.abc import Container, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from types import MemberDescriptorType, ModuleType
from typing import Any

_APPARATUS = (
    *(type, partial, ModuleType, re.Pattern, weakref.ref),
    *(logging.Logger, logging.LoggerAdapter, logging.Handler, io.IOBase, Executor),
    *(type(threading.Lock()), type(threading.RLock()), threading.Thread),
    *(threading.Condition, threading.Event, threading.Semaphore),
)
"""What a program sets up for itself at each start, and so is known not to be state."""


def attributes_of(value: object, declared: Container[object] = ()) -> dict[str, Any]:
    """Give those that may be state, apart from the declared ones."""
    return {
        name: held
        for name, held in every_attribute(value)
        if _is_ordinary(name) and name not in declared and not _is_apparatus(held)
    }


def apparatus_of(value: object) -> dict[str, Any]:
    """Give those that `attributes_of` leaves out as no state."""
    return {name: held for name, held in every_attribute(value) if _is_apparatus(held)}


def set_attributes(value: object, attributes: dict[str, object]) -> object:
    for name, held in attributes.items():
        if isinstance(value, dict) and dataclasses.is_dataclass(value) and not is_frozen(value):
            # A dataclass that is a dict too keeps its items in step through its own __setattr__.
            setattr(value, name, held)
        else:
            object.__setattr__(value, name, held)
    return value


def is_frozen(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_params__") and value.__dataclass_params__.frozen


def can_gain(kind: type, name: str) -> bool:
    """Say whether a name from a file may be set: it must not reach a property or hide a method."""
    in_class = inspect.getattr_static(kind, name, None)
    if isinstance(in_class, MemberDescriptorType):
        return _is_ordinary(name)
    is_free = not inspect.isdatadescriptor(in_class) and not inspect.isfunction(in_class)
    return _is_ordinary(name) and is_free and kind.__dictoffset__ != 0


def every_attribute(value: object) -> Iterator[tuple[str, Any]]:
    # A dict that looks attributes up among its items may answer to any name.
    with suppress(AttributeError):
        yield from list(object.__getattribute__(value, "__dict__").items())
    for kind in type(value).__mro__:
        if "__slots__" in vars(kind):
            for name, slot in vars(kind).items():
                if isinstance(slot, MemberDescriptorType):
                    with suppress(AttributeError):
                        yield name, slot.__get__(value)


def _is_ordinary(name: object) -> bool:
    return type(name) is str and not (name.startswith("__") and name.endswith("__"))


def _is_apparatus(value: object) -> bool:
    if isinstance(value, list | tuple | dict) and value:
        return all(map(_is_tool, value.values() if isinstance(value, dict) else value))
    return _is_tool(value)


def _is_tool(value: object) -> bool:
    return isinstance(value, _APPARATUS) or inspect.isroutine(value)
