"""What an object holds besides its pytree children: code, settings, and loose state."""

import dataclasses
import random
import zlib
from collections import deque
from collections.abc import Mapping
from enum import Enum
from functools import partial
from inspect import isroutine
from typing import Any

import jax
import numpy as np

from relume_jax import _private

_SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic, np.dtype, Enum)
_LONGEST_NOTED = 100


def attributes_of(node: object) -> dict[str, Any]:
    """Give an object's attributes, whether they are in its dict or are slotted fields."""
    fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
    slotted = {f.name: getattr(node, f.name) for f in fields if hasattr(node, f.name)}
    return slotted | dict(getattr(node, "__dict__", {}))


def is_array(value: object) -> bool:
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct | np.ndarray)


def is_function(value: Any) -> bool:
    """Say whether this is code alone. An object that can be called may well have state."""
    if _private.is_tree_node(type(value)):
        return False
    if isinstance(value, partial):
        bound = jax.tree.leaves((value.args, value.keywords))
        return is_function(value.func) and not any(map(is_array, bound))
    if isroutine(value) or isinstance(value, type | np.ufunc):
        return True
    return callable(value) and type(value).__module__.partition(".")[0] in ("jax", "jaxlib")


def is_setting(value: Any) -> bool:
    """Say whether this is a plain value whose text is the same in every process."""
    if type(value) in (tuple, list, deque) or isinstance(value, dict):
        return all(map(is_setting, value.items() if isinstance(value, dict) else value))
    return isinstance(value, _SCALARS)


def is_generator(value: object) -> bool:
    return type(value) in (np.random.Generator, np.random.RandomState, random.Random)


def notes_on(attributes: Mapping[Any, Any]) -> dict[str, Any] | None:
    """Note the attributes that are not restored, so that a restore can say which differ."""
    settings = {}
    for name, value in attributes.items():
        if is_setting(value):
            settings[str(name)] = _shortened(repr(value))
        elif is_function(value) and hasattr(value, "__name__"):
            settings[str(name)] = str(value.__name__)
    return {"settings": settings} if settings else None


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_NOTED:
        return text
    return f"{text[:40]}... with the checksum {zlib.crc32(ascii(text).encode()):08x}"
