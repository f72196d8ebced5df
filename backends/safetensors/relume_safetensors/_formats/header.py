"""The header of a safetensors file."""

import struct
from functools import cache
from typing import Any

import msgspec
import numpy as np

from relume import UnsupportedError

ALIGNMENT = 4096
MAX_HEADER = 100_000_000
TAG_BY_NAME = {
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}
"""The dtypes that every release of safetensors since 0.4 knows."""


class Tensor(msgspec.Struct, gc=False):
    """One entry of a header. The offsets count from the end of the header."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


@cache
def _tag(dtype: np.dtype[Any]) -> str | None:
    return TAG_BY_NAME.get(dtype.name) if dtype == dtype.newbyteorder("<") else None


def describe(dtype: np.dtype[Any], shape: tuple[int, ...], start: int, stop: int) -> Tensor:
    """Describe a piece. One of a dtype that safetensors lacks appears as its bytes."""
    if tag := _tag(dtype):
        return Tensor(tag, shape, (start, stop))
    return Tensor("U8", (*shape, dtype.itemsize), (start, stop))


def encode_header(entries: dict[str, Any]) -> bytes:
    """Give all that precedes the data, padded so that the data is aligned."""
    text = msgspec.json.encode(entries)
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    if len(text) > MAX_HEADER:
        raise UnsupportedError(
            f"the names of {len(entries):,} arrays overflow a safetensors header; stack them"
        )
    return struct.pack("<Q", len(text)) + text
