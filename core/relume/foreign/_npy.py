"""One array as `numpy.save` writes it. NumPy reads the header, and the data stays in the file."""

import pickle
from collections.abc import Mapping
from io import BufferedReader, BytesIO
from itertools import accumulate
from math import prod
from operator import mul
from tokenize import TokenError
from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib import format as npy

from relume.foreign._span import Span, SpanArray, check_axes, check_crc
from relume.foreign._unpickle import Rule, Unpickler
from relume.plugin import Unreadable

_MAX_HEADER = 1 << 20
_MOST_PADDING = 4096
_FIRST_FIELD = 10
"""Where a header's text begins, after the signature, the version and the length."""
_FLOAT8, _BYTES = b"{'descr': '<f1'", b"{'descr': '|u1'"


class _UnusableHeaderError(Exception):
    """A header is whole, and is not read. The text ends a sentence about its array."""


def read_npy(
    span: Span, rules: Mapping[str, Rule] | None = None, *, trust: bool = False
) -> tuple[Any, int]:
    """Give the array of `numpy.save` with which a span begins, and how many bytes it takes.

    A numeric array is a `SpanArray`, of which nothing has been read. Text, dates and records are
    a NumPy array. An array of objects is a pickle: it is read by an `Unpickler` with `rules`, and
    may run code only with `trust`. Call it inside `parsing`, which reports a malformed array.

    An array whose header is over 1 MiB, without `trust`, or names a dtype that NumPy does not
    know, takes the rest of the span. It raises `UnsupportedError` when it is read.
    """
    max_header = span.size if trust else _MAX_HEADER
    try:
        # A part has no CRC, whose check would read all the data now.
        shape, is_fortran, dtype, start = _header(span.part(0, span.size), max_header)
    except _UnusableHeaderError as reason:
        check_crc(span)
        return Unreadable((span.size,), np.dtype(np.uint8), str(reason)), span.size
    check_axes(shape, span.where)
    if dtype.hasobject:
        check_crc(span)
        rest = span.part(start, span.size - start)
        unpickler = Unpickler(rest, rules)
        trusted = (lambda: pickle.load(rest.stream()).tolist()) if trust else None
        return unpickler.load(trusted), start + unpickler.size
    size = start + span.part(start, prod(shape) * dtype.itemsize).size
    if dtype.kind not in "biufc" and dtype != ml_dtypes.bfloat16:
        return npy.read_array(span.stream(), max_header_size=max_header), size
    if size == start:
        check_crc(span)  # No read will.
    strides = tuple(accumulate(shape[:-1], mul, initial=dtype.itemsize))
    return SpanArray(span, shape, dtype, start, strides if is_fortran and shape else None), size


def _header(span: Span, max_size: int) -> tuple[tuple[int, ...], bool, np.dtype[Any], int]:
    stream = span.stream()
    # NumPy writes this name for float8_e5m2, and cannot read it back.
    if is_float8 := stream.peek().startswith(_FLOAT8, _FIRST_FIELD):
        stream = BufferedReader(BytesIO(stream.peek().replace(_FLOAT8, _BYTES, 1)))
    is_first_version = npy.read_magic(stream) == (1, 0)
    if not is_first_version:
        _require_short(span, max_size)
    read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    try:
        shape, is_fortran, dtype = read(stream, max_header_size=max_size)
    except ValueError as error:
        if isinstance(error.__cause__, TypeError):
            raise _UnusableHeaderError(
                "has a dtype that NumPy cannot read back; save it as a view of unsigned integers"
            ) from error
        raise
    except (SyntaxError, TokenError) as error:
        raise ValueError("the header of an array is malformed") from error
    if is_float8:
        dtype = np.dtype(ml_dtypes.float8_e5m2)
    elif dtype == np.dtype("V2"):
        # NumPy has no name for bfloat16, and JAX reads it back in this way too.
        dtype = np.dtype(ml_dtypes.bfloat16)
    return shape, is_fortran, dtype, stream.tell()


def _require_short(span: Span, max_size: int) -> None:
    """Refuse a header that would take much memory to parse, as a dtype of many fields does."""
    size = int.from_bytes(span.part(npy.MAGIC_LEN, 4).read(), "little")
    header = span.part(npy.MAGIC_LEN + 4, size)
    if size <= max_size:
        return
    # A damaged size is unlikely to point at the end of a dict, or at its padding.
    if not header.part(size - _MOST_PADDING, _MOST_PADDING).read().rstrip().endswith(b"}"):
        raise ValueError("the header of an array is malformed")
    raise _UnusableHeaderError(
        f"has a header of {size:,} bytes, over the limit of {max_size:,}; pass trust=True"
    )
