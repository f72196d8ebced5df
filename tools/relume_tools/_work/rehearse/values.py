"""Reduces plain values, arrays and generators to digests that are equal only bit for bit."""

import array
import datetime
import decimal
import enum
import fractions
import pathlib
import time
import uuid
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import xxhash

from relume import RNG, Leaf
from relume.plugin import Array, Ranked, capture

_PLAIN = (
    type(None),
    int,
    float,
    complex,
    str,
    bytes,
    bytearray,
    array.array,
    range,
    slice,
    enum.Enum,
    np.generic,
    np.dtype,
    datetime.date,
    datetime.timedelta,
    decimal.Decimal,
    fractions.Fraction,
    pathlib.PurePath,
    uuid.UUID,
)
_LONGEST_TEXT = 40
_DAY = 86_400


@dataclass(frozen=True, slots=True)
class Value:
    """What stands for a value in a survey. Only the digest is compared."""

    digest: str
    text: str = field(compare=False)
    kind: Literal["plain", "clock", "array", "generator"] = field(default="plain", compare=False)


def is_plain(value: object) -> bool:
    return issubclass(type(value), _PLAIN)


def plain_value(value: object) -> Value:
    # Python refuses to print an integer of thousands of digits.
    text = hex(value) if type(value) is int and value.bit_length() > 1024 else repr(value)
    kind: Literal["plain", "clock"] = "clock" if _is_now(value) else "plain"
    if len(text) <= _LONGEST_TEXT:
        return Value(text, text, kind)
    return Value(_digest(text), f"{text[: _LONGEST_TEXT - 3]}...", kind)


def _is_now(value: object) -> bool:
    """Say whether a value is a recent reading of the wall clock."""
    now = time.time()
    if isinstance(value, datetime.datetime):
        return abs(value.year - datetime.date.today().year) <= 1
    units = (1, 1e3, 1e9) if isinstance(value, int | float) else ()
    return any((now - _DAY) * unit < value < (now + _DAY) * unit for unit in units)  # type: ignore[operator]


def array_value(live: Array) -> Value:
    """Digest the parts of an array that this process holds."""
    text = f"{live.dtype}{list(live.shape)}"
    digest = xxhash.xxh3_128(text.encode())
    for box in () if live.abstract else live.boxes:
        if box.size:
            values = np.ascontiguousarray(live.get(box))
            digest.update(values.reshape(-1).view(np.uint8).data)
            if not live.shape:
                text = str(values.item())
    return Value(digest.hexdigest(), text, "array")


def global_generators() -> dict[str, Value]:
    return {
        name: Value(tree_digest(tree), "a global generator", "generator")
        for name, tree in saved_tree(RNG()).items()
    }


def saved_tree(value: object) -> Any:
    """Give what a save of the value would hold, with a `Leaf` for each array."""
    return _own(capture(value).record.tree)


def _own(tree: Any) -> Any:
    """Give a tree of dicts alone, with this process's values where each rank has its own."""
    if isinstance(tree, Ranked):
        return _own(tree.first)
    if isinstance(tree, dict):
        return {key: _own(part) for key, part in tree.items()}
    return _own(dict(enumerate(tree))) if isinstance(tree, list | tuple) else tree


def tree_digest(tree: Any) -> str:
    """Digest a saved tree as a whole."""
    if isinstance(tree, Leaf) and tree.array:
        return array_value(tree.array).digest
    if isinstance(tree, dict):
        return _digest(repr([(key, tree_digest(part)) for key, part in tree.items()]))
    return plain_value(tree).digest


def _digest(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode(errors="backslashreplace"))
