"""Lists the tensors of any safetensors file, and believes nothing that its header claims."""

import json
import re
from math import prod
from typing import Any, NamedTuple

import ml_dtypes
import msgspec
import numpy as np

from relume import UnsupportedError
from relume.foreign import Span, SpanArray, parsing
from relume.plugin import Unreadable
from relume_safetensors._formats.header import MAX_HEADER, TAG_BY_NAME, Tensor

METADATA = "__metadata__"
ALL_TAGS = {np.dtype(name): tag for name, tag in TAG_BY_NAME.items()} | {
    np.dtype(np.complex64): "C64",
    np.dtype(ml_dtypes.float8_e4m3fnuz): "F8_E4M3FNUZ",
    np.dtype(ml_dtypes.float8_e5m2fnuz): "F8_E5M2FNUZ",
    np.dtype(ml_dtypes.float8_e8m0fnu): "F8_E8M0",
}
_MAX_AXES = 32
_ANY_TAG = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
_DTYPES = {tag: dtype for dtype, tag in ALL_TAGS.items()}
_PACKED = {"F4": "float4_e2m1fn_x2", "F6_E2M3": "float6_e2m3fn_x4", "F6_E3M2": "float6_e3m2fn_x4"}
"""The variant of each dtype that is narrower than a byte. The first is torch's name for it."""
_BITS = {tag: 8 * dtype.itemsize for tag, dtype in _DTYPES.items()} | {
    tag: int(tag[1]) for tag in _PACKED
}


class Contents(NamedTuple):
    """What one file holds, and the offset at which its header ends."""

    arrays: dict[str, SpanArray | Unreadable]
    metadata: dict[str, str]
    data_start: int


def list_tensors(file: Span) -> Contents:
    with parsing(file.where):
        size = int.from_bytes(file.part(0, 8).read(), "little")
        header = file.part(8, size)
        if size > MAX_HEADER:
            problem = f"header is over the limit of {MAX_HEADER:,} bytes"
            # A damaged size is unlikely to point at the end of a JSON object, or at its padding.
            if header.part(size - 8, 8).read().rstrip().endswith(b"}"):
                raise UnsupportedError(f"{file.where} cannot be read: its {problem}")
            raise ValueError(f"its {problem}")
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


def _array(data: Span, name: str, tensor: Tensor) -> SpanArray | Unreadable:
    start, stop = tensor.data_offsets
    span, shape = data.part(start, stop - start), tensor.shape
    if not _ANY_TAG.fullmatch(tensor.dtype):
        raise ValueError(f"{name!r} has the malformed dtype {tensor.dtype!r}")
    if len(shape) > _MAX_AXES:
        raise UnsupportedError(
            f"{data.where} holds {name[:200]!a} with {len(shape):,} axes, over the limit of "
            f"{_MAX_AXES}; reshape it, and save it again"
        )
    if (bits := _BITS.get(tensor.dtype)) is None:
        if prod(shape) > 8 * span.size:
            raise ValueError(f"{name!r} has {span.size:,} bytes, and the shape {[*shape]}")
        reason = (
            f"is stored as {tensor.dtype}, a dtype that this release of relume does not know; "
            "leave that tensor out, or convert it with the tool that wrote it"
        )
        return Unreadable(shape, np.dtype(np.uint8), reason)
    if prod(shape) * bits != 8 * span.size:
        raise ValueError(f"{name!r} has {span.size:,} bytes, and is {tensor.dtype}{[*shape]}")
    if tensor.dtype in _DTYPES:
        return SpanArray(span, shape, _DTYPES[tensor.dtype])
    # NumPy has no packed dtype, so these are their bytes: in rows, if a row ends on a byte.
    row_bytes, spare_bits = divmod(shape[-1] * bits, 8)
    shape = (span.size,) if spare_bits else (*shape[:-1], row_bytes)
    array = SpanArray(span, shape, np.dtype(np.uint8))
    array.framework, array.variant = "torch", _PACKED[tensor.dtype]
    return array


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(entries := dict(pairs)) < len(pairs):
        raise ValueError("its header repeats a name")
    return entries
