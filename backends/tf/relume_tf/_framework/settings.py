"""Notes what a model's own classes hold outside variables, so that a restore can compare it.

Numbers, tensors and NumPy arrays in attributes are nearly always constants, and a traced function
has them built in. So they are not restored, and a restore says which of them differ.
"""

import random
import zlib
from collections import deque
from contextlib import suppress
from functools import cache
from inspect import isfunction, unwrap
from math import prod

import numpy as np

from relume import UnsupportedError
from relume.plugin import Array, Keys, describe, spell
from relume_tf import _private
from relume_tf._framework.kinds import Kind, is_a, is_from_library, is_library_class, kind_of
from relume_tf._framework.structure import Part

_LARGEST_COMPARED = 1 << 24
"""The elements of an array that is read at every save only to be compared."""
_LONGEST_SHOWN = 40
_NUMBERS = (int, float, np.number)
_OWNERS = (Kind.LAYER, Kind.METRIC, Kind.HOLDER)
_NO_STATE = frozenset(
    """
    built trainable training autocast supports_jit compiled steps_per_execution stop_training
    stop_evaluating stop_predicting args cfg config hparams
    """.split()  # noqa: SIM905
)


def settings_of(parts: list[Part]) -> dict[str, str]:
    settings = {}
    for part in parts:
        if part.kind is Kind.LAYER and getattr(part.value, "lora_enabled", False):
            # It scales the adapter, and `relume lora fuse` reads it here.
            alpha = getattr(part.value, "lora_alpha", part.value.lora_rank)
            settings[spell((*part.keys, "lora_alpha"))] = str(alpha)
        if part.kind in _OWNERS:
            own = settings_in(part.value)
            settings |= {spell((*part.keys, *keys)): text for keys, text in own.items()}
    return settings


def functions_of(parts: list[Part]) -> dict[str, object]:
    """Give the attributes among which a model's own classes may hold functions."""
    return {
        spell((*part.keys, name)): value
        for part in parts
        if part.kind in _OWNERS and not is_from_library(part.value)
        for name, value in _private.attributes(part.value)
        if not _is_frameworks(part.value, name)
    }


def settings_in(owner: object, *, with_helpers: bool = True) -> dict[Keys, str]:
    """Of a library's object, give only rates and factors, which a callback may have changed."""
    is_own = not is_from_library(owner)
    settings: dict[Keys, str] = {}
    for name, value in _private.attributes(owner):
        if name in _NO_STATE or _is_frameworks(owner, name):
            continue
        if (is_own or type(value) is float) and (text := _text(value)):
            settings[name,] = text
        elif with_helpers and _is_helper(value, in_own=is_own):
            inner = settings_in(value, with_helpers=False)
            settings |= {(name, *keys): text for keys, text in inner.items()}
    return settings


def _is_helper(value: object, *, in_own: bool) -> bool:
    if kind_of(value) is not None or isinstance(value, type) or not hasattr(value, "__dict__"):
        return False
    return is_a(value, "Regularizer") or (in_own and not is_from_library(value))


def _is_frameworks(owner: object, name: str) -> bool:
    kind: type = type(owner)
    return name.startswith("_") and name not in _named_by(kind)


@cache
def _named_by(kind: type) -> frozenset[str]:
    """Give the names that the user's own methods use, as against the framework's private ones."""
    own = [base for base in kind.__mro__ if not is_library_class(base)]
    methods = [member for base in own for member in vars(base).values() if isfunction(member)]
    return frozenset(name for method in methods for name in unwrap(method).__code__.co_names)


def _text(value: object) -> str | None:
    if isinstance(value, _NUMBERS):
        return str(value)
    if isinstance(value, list | tuple | deque | dict):
        numbers = [*value.values()] if isinstance(value, dict) else [*value]
        return _numbers(numbers) if all(isinstance(n, _NUMBERS) for n in numbers) else None
    if isinstance(value, np.random.Generator):
        return _generator(value.bit_generator.state)
    if type(value) is random.Random:
        return _generator(value.getstate())
    if kind_of(value) is None and hasattr(value, "__array__"):
        # A symbolic tensor has no values.
        with suppress(UnsupportedError):
            if isinstance(array := describe(value), Array):
                return _array(array)
    return None


def _numbers(numbers: list[object]) -> str:
    text = f"[{', '.join(map(str, numbers))}]"
    if len(text) <= _LONGEST_SHOWN:
        return text
    return f"{len(numbers)} numbers with the checksum {zlib.crc32(text.encode()):08x}"


def _generator(state: object) -> str:
    return f"a generator with the checksum {zlib.crc32(repr(state).encode()):08x}"


def _array(array: Array) -> str:
    text = f"{array.dtype}{list(array.shape)}"
    if array.abstract or array.distributed or not 0 < prod(array.shape) <= _LARGEST_COMPARED:
        return text
    checksum = 0
    for box in array.boxes:
        checksum = zlib.crc32(array.get(box).tobytes(), checksum)
    return f"{text} with the checksum {checksum:08x}"
