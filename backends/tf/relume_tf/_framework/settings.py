"""Notes what a model's own classes hold outside variables, so that a restore can compare it.

Numbers, tensors and NumPy arrays in attributes are nearly always constants, and a traced function
has them built in. So they are not restored, and a restore says which of them differ.
"""

import random
import zlib
from contextlib import suppress
from math import prod

import numpy as np

from relume import UnsupportedError
from relume.plugin import Array, describe, spell
from relume_tf import _private
from relume_tf._framework.kinds import Kind, is_from_library, kind_of
from relume_tf._framework.structure import Part

_LARGEST_COMPARED = 1 << 24
"""The elements of an array that is read at every save only to be compared."""
_NO_STATE = frozenset(
    """
    built trainable training autocast supports_jit compiled steps_per_execution stop_training
    stop_evaluating stop_predicting
    """.split()  # noqa: SIM905
)


def settings_of(parts: list[Part]) -> dict[str, str]:
    settings = {}
    for part in parts:
        if part.kind is Kind.LAYER and getattr(part.value, "lora_enabled", False):
            # It scales the adapter, and `relume lora fuse` reads it here.
            alpha = getattr(part.value, "lora_alpha", part.value.lora_rank)
            settings[spell((*part.keys, "lora_alpha"))] = str(alpha)
        if part.kind in (Kind.LAYER, Kind.METRIC, Kind.HOLDER) and not is_from_library(part.value):
            for name, value in _private.attributes(part.value):
                if not name.startswith("_") and name not in _NO_STATE and (text := _text(value)):
                    settings[spell((*part.keys, name))] = text
    return settings


def _text(value: object) -> str | None:
    if isinstance(value, int | float | np.number):
        return str(value)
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
