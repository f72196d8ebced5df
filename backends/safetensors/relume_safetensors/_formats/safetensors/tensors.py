"""Lists the tensors of any safetensors file, and believes nothing that its header claims."""

import json
from math import prod
from typing import Any, NamedTuple

import ml_dtypes
import msgspec
import numpy as np

from relume import UnsupportedError
from relume.foreign import Span, SpanArray, parsing
from relume_safetensors._formats.header import MAX_HEADER, TAG_BY_NAME, Tensor

METADATA = "__metadata__"
ALL_TAGS = {np.dtype(name): tag for name, tag in TAG_BY_NAME.items()} | {
    np.dtype(np.complex64): "C64",
    np.dtype(ml_dtypes.float8_e4m3fnuz): "F8_E4M3FNUZ",
    np.dtype(ml_dtypes.float8_e5m2fnuz): "F8_E5M2FNUZ",
    np.dtype(ml_dtypes.float8_e8m0fnu): "F8_E8M0",
}
_DTYPES = {tag: dtype for dtype, tag in ALL_TAGS.items()}
_PACKED = ("F4", "F6_E2M3", "F6_E3M2")


class Contents(NamedTuple):
    """What one file holds, and the offset at which its header ends."""

    arrays: dict[str, SpanArray]
    metadata: dict[str, str]
    data_start: int


def list_tensors(file: Span) -> Contents:
    with parsing(file.where):
        size = int.from_bytes(file.part(0, 8).read(), "little")
        header = file.part(8, size)
        if size > MAX_HEADER:
            raise ValueError(f"its header is over the limit of {MAX_HEADER:,} bytes")
        entries = json.loads(header.read().decode(), object_pairs_hook=_without_repeats)
        metadata = msgspec.convert(entries.pop(METADATA, None) or {}, dict[str, str])
        tensors = msgspec.convert(entries, dict[str, Tensor])
        data, end = file.part(8 + size, file.size - 8 - size), 0
        for start, stop in sorted(tensor.data_offsets for tensor in tensors.values()):
            if start != end:
                raise ValueError(f"its tensors overlap or leave a gap at byte {end:,} of the data")
            end = stop
        if end != data.size:
            raise ValueError(f"it should hold {end:,} bytes of data, and holds {data.size:,}")
        arrays = {name: _array(data, name, tensor) for name, tensor in tensors.items()}
    return Contents(arrays, metadata, 8 + size)


def _array(data: Span, name: str, tensor: Tensor) -> SpanArray:
    if tensor.dtype in _PACKED:
        raise UnsupportedError(
            f"{name!a} in {data.where} is {tensor.dtype}, a packed dtype that NumPy cannot hold"
        )
    if tensor.dtype not in _DTYPES:
        raise ValueError(f"{name!r} has the unknown dtype {tensor.dtype!r}")
    start, stop = tensor.data_offsets
    dtype, shape = _DTYPES[tensor.dtype], tensor.shape
    if len(shape) > 32 or prod(shape) * dtype.itemsize != stop - start:
        raise ValueError(f"{name!r} has {stop - start:,} bytes, and is {dtype}{list(shape[:33])}")
    return SpanArray(data.part(start, stop - start), shape, dtype)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(entries := dict(pairs)) < len(pairs):
        raise ValueError("its header repeats a name")
    return entries
