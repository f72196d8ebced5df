"""The header of a safetensors file."""

import struct
from typing import Any

import ml_dtypes
import msgspec
import numpy as np

from relume import UnsupportedError
from relume_safetensors._layout import ALIGNMENT

MAX_HEADER = 100_000_000
TAGS: dict[np.dtype[Any], str] = {
    np.dtype(kind): tag
    for tag, kind in {
        **{f"{tag}{8 * size}": f"<{tag.lower()}{size}" for tag in "IU" for size in (1, 2, 4, 8)},
        "BOOL": "?",
        "F16": "<f2",
        "F32": "<f4",
        "F64": "<f8",
        "BF16": ml_dtypes.bfloat16,
        "F8_E4M3": ml_dtypes.float8_e4m3fn,
        "F8_E5M2": ml_dtypes.float8_e5m2,
    }.items()
}
"""The dtypes that every release of safetensors since 0.4 knows."""


class Tensor(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def describe(dtype: np.dtype[Any], shape: tuple[int, ...], start: int, stop: int) -> Tensor:
    """Describe a piece. One of a dtype that safetensors lacks appears as its bytes."""
    if tag := TAGS.get(dtype):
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
