"""Ranges of a file, and the arrays that lie in them, read only when they are asked for."""

from __future__ import annotations

import io
import os
import shutil
import struct
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from gzip import BadGzipFile
from math import prod
from threading import Lock
from typing import IO, Any, Protocol
from zipfile import BadZipFile

import msgspec
import numpy as np
from numpy.typing import NDArray

from relume import CorruptError, UnsupportedError
from relume.plugin import (
    Array,
    Box,
    Location,
    Reader,
    Record,
    Request,
    Unreadable,
    run_in_threads,
)

Shape = tuple[int, ...]

_BYTES_AT_ONCE = 16 << 20
_THREADED_FROM = 1 << 20
_THREADS = 4
_MAX_AXES = 32
_MAX_REPEATED_BYTES = 256 << 20
"""How much larger than its data an array may be, by repeating it with a stride of zero."""
_MALFORMED = (
    ArithmeticError,
    AttributeError,
    BadGzipFile,
    BadZipFile,
    EOFError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    msgspec.MsgspecError,
    struct.error,
    zlib.error,
)


@contextmanager
def parsing(where: object) -> Iterator[None]:
    """Turn the errors that malformed content causes into a `CorruptError` that is safe to print."""
    try:
        yield
    except _MALFORMED as error:
        cause = ascii(str(error)[:300])[1:-1].replace("\\'", "'")
        raise CorruptError(f"{where} is damaged: {cause}; use another copy") from error


def check_axes(shape: Shape, where: object) -> None:
    if len(shape) > _MAX_AXES:
        raise UnsupportedError(
            f"{where} holds an array of {len(shape):,} axes, over the limit of {_MAX_AXES}; "
            "reshape it, and save it again"
        )


def _slab_bytes(nbytes: int) -> int:
    """Give how much to read of so many bytes at once. All threads' slabs are still less."""
    return min(max(nbytes // (2 * _THREADS), 64 << 10), _BYTES_AT_ONCE)


class _File:
    """An open file that spans share. It closes when the last of them is gone."""

    def __init__(self, file: IO[bytes], where: object) -> None:
        self.where, self._file, self._lock = where, file, Lock()
        # A read by position needs no lock, and does not disturb a forked child's reads.
        self._by_position = hasattr(os, "preadv") and type(getattr(file, "raw", None)) is io.FileIO
        # An object in a store gives ranges to several threads at once. Small reads share a buffer.
        self._read_range = getattr(getattr(file, "raw", None), "read_range", None)
        self.close = weakref.finalize(self, file.close)

    def fill(self, start: int, buffer: memoryview) -> None:
        while buffer:
            if self._by_position:
                count = os.preadv(self._file.fileno(), [buffer[: 1 << 30]], start)
            elif len(buffer) >= _THREADED_FROM and self._read_range:
                data = self._read_range(start, min(len(buffer), _BYTES_AT_ONCE))
                buffer[: (count := len(data))] = data
            else:
                with self._lock:
                    self._file.seek(start)
                    count = self._file.readinto(buffer)  # type: ignore[attr-defined]
            if not count:
                raise CorruptError(f"{self.where} was cut short while it was being read")
            start, buffer = start + count, buffer[count:]


class Span:
    """A range of an open file. Any thread may read it. The file closes with its last span.

    Make one with `open`, `of` or `spool`.

    Attributes:
        size: Its length in bytes.
        where: What messages call the file.
    """

    def __init__(self, file: _File, start: int, size: int, crc: int | None = None) -> None:
        self._file, self._start, self._crc = file, start, crc
        self.size, self.where = size, file.where

    @classmethod
    def open(cls, location: Location) -> Span:
        """Open a file, and give the span of all of it."""
        return cls.of(location.open(), location)

    @classmethod
    def of(cls, file: IO[bytes], where: object) -> Span:
        """Give the span of a whole file that is open and can seek. Messages call it `where`."""
        return cls(_File(file, where), 0, file.seek(0, os.SEEK_END))

    @classmethod
    def spool(cls, stream: Any, where: object) -> Span:
        """Copy a stream that cannot be read by position to a temporary file."""
        file = tempfile.TemporaryFile()
        owner = _File(file, where)
        shutil.copyfileobj(stream, file)
        file.flush()
        return cls(owner, 0, file.tell())

    def part(self, start: int, size: int, *, crc: int | None = None) -> Span:
        """Give a range of this one. With a CRC-32, its first read checks all of it."""
        if not 0 <= start <= start + size <= self.size:
            raise ValueError(
                f"it is cut short: {size:,} bytes should start at byte {start:,} of {self.size:,}"
            )
        return Span(self._file, self._start + start, size, crc)

    def fill(self, start: int, buffer: memoryview) -> None:
        """Fill a buffer with the bytes from `start` on, counted from the start of this span."""
        self._file.fill(self._start + start, buffer)
        if (expected := self._crc) is None:
            return
        if len(buffer) == self.size:
            found = zlib.crc32(buffer)
        else:
            found, stream = 0, self.part(0, self.size).stream()
            slab = memoryview(bytearray(min(self.size, _slab_bytes(self.size))))
            while count := stream.readinto(slab):
                found = zlib.crc32(slab[:count], found)
        if found != expected:
            raise CorruptError(f"{self.where} is damaged: a CRC does not match; use another copy")
        self._crc = None

    def read(self) -> bytes:
        """Give all its bytes."""
        self.fill(0, memoryview(data := bytearray(self.size)))
        return bytes(data)

    def stream(self) -> io.BufferedReader:
        """Give a file object that reads this span, for a library that wants one."""
        return io.BufferedReader(_Cursor(self))

    def close(self) -> None:
        """Close the file now, for all its spans."""
        self._file.close()


def check_crc(span: Span) -> None:
    """Compare a span's CRC now, if it has one that no read has compared."""
    span.fill(0, memoryview(bytearray()))


class _Cursor(io.RawIOBase):
    """A span as a stream, with a position of its own."""

    def __init__(self, span: Span) -> None:
        self._span, self._position = span, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._span.size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._span.size - self._position))
        self._span.fill(self._position, memoryview(buffer)[:count])
        self._position += count
        return count


class SpanArray(Array):
    """An array in a span. `start` and `strides` count bytes, and the default order is C's.

    It raises `ValueError` unless the span really holds such an array, and `UnsupportedError` for
    one with too many axes or repeats.

    Attributes:
        span: The span that holds the values.
    """

    def __init__(
        self,
        span: Span,
        shape: Shape,
        dtype: np.dtype[Any],
        start: int = 0,
        strides: Shape | None = None,
    ) -> None:
        check_axes(shape, span.where)
        numbers = (start, *shape, *(strides or ()))
        if not all(type(n) is int and 0 <= n < 2**58 for n in numbers):
            raise ValueError("an array has an impossible shape or position")
        super().__init__(tuple(shape), dtype)
        self.span, self._start = span, start
        self._strides = self._dense(shape) if strides is None else tuple(strides)
        if (
            len(self._strides) != len(shape)
            or prod(filter(None, shape)) >= 2**56
            or (0 not in shape and start + self._extent(shape) > span.size)
        ):
            raise ValueError(f"{span.size:,} bytes cannot hold an array {dtype}{list(shape)}")
        if prod(shape) * dtype.itemsize > span.size + _MAX_REPEATED_BYTES:
            raise UnsupportedError(
                f"{span.where} holds an array {dtype}{list(shape)} that is expanded from "
                f"{span.size:,} bytes, by over the limit of {_MAX_REPEATED_BYTES >> 20} MiB; save "
                "its contiguous() instead"
            )

    def _dense(self, shape: Shape) -> Shape:
        return tuple(prod(shape[axis + 1 :]) * self.dtype.itemsize for axis in range(len(shape)))

    def _extent(self, shape: Shape) -> int:
        """Give the bytes from the first element of a box of this shape to the end of its last."""
        axes = zip(shape, self._strides, strict=True)
        return self.dtype.itemsize + sum((size - 1) * stride for size, stride in axes)

    def get(self, box: Box) -> NDArray[Any]:
        """Read a box into a new array."""
        out = np.empty(box.shape, self.dtype)
        if out.size:
            self.fill(box, out)
        return out

    def fill(self, box: Box, out: NDArray[Any]) -> None:
        """Read a box straight into `out`, which may have any strides."""
        start = self._start + sum(
            n * step for n, step in zip(box.offset, self._strides, strict=True)
        )
        extent, strides = self._extent(out.shape), self._strides
        if out.flags.c_contiguous and all(
            n == 1 or a == b for n, a, b in zip(out.shape, out.strides, strides, strict=True)
        ):
            self.span.fill(start, out.reshape(-1).view(np.uint8).data)
        elif extent <= _slab_bytes(prod(self.shape) * self.dtype.itemsize):
            self.span.fill(start, (data := np.empty(extent, np.uint8)).data)
            out[...] = np.ndarray(out.shape, self.dtype, data, strides=strides)
        else:
            check_crc(self.span)  # Its slab is freed before those of the halves are taken.
            # Halving along the widest stride shrinks the stretch of the file the most.
            divisible = [axis for axis, size in enumerate(out.shape) if size > 1]
            axis = max(divisible, key=strides.__getitem__)
            offset = list(box.offset)
            for half in np.array_split(out, 2, axis):
                self.fill(Box(tuple(offset), half.shape), half)
                offset[axis] += half.shape[axis]


def lone_shard(shape: Shape, dtype: np.dtype[Any]) -> Unreadable:
    reason = (
        "is only one rank's part of a distributed tensor; save it from all ranks with "
        "relume.save, or save its full_tensor()"
    )
    return Unreadable(shape, dtype, reason)


class _Closable(Protocol):
    """Whatever a reader must close when it is closed itself."""

    def close(self) -> None: ...


class SpanReader(Reader):
    """The `Reader` of a `foreign_record`. It reads arrays that have `fill` straight into place.

    `files` are what `close` closes, such as a `Span` or a `Zip`.
    """

    concurrent = True

    def __init__(self, record: Record, *files: _Closable) -> None:
        super().__init__(record)
        self._files = files
        # A trusted pickle may give a live tensor, of which this process holds only a shard.
        for leaf in record.leaves.values():
            if leaf.array and sum(box.size for box in leaf.array.boxes) < prod(leaf.shape):
                leaf.array = lone_shard(leaf.shape, leaf.dtype)

    def read(self, requests: Sequence[Request]) -> None:
        """Fill each buffer with its box. Large ones are read on several threads."""
        # A thread is worth it only for a large array, so the small ones are one task.
        small = [request for request in requests if request[2].nbytes < _THREADED_FROM]
        large = [[request] for request in requests if request[2].nbytes >= _THREADED_FROM]
        run_in_threads(self._fill_all, [small, *large], min(_THREADS, len(large)))

    def _fill_all(self, requests: list[Request]) -> None:
        for request in requests:
            self._fill(request)

    def _fill(self, request: Request) -> None:
        leaf, box, out = request
        fill: Callable[[Box, NDArray[Any]], None] | None = getattr(leaf.array, "fill", None)
        try:
            if fill:
                fill(box, out)
            else:
                super().read([request])
        except CorruptError as error:
            raise CorruptError(f"{leaf.path or 'the root'}: {error}") from error

    def close(self) -> None:
        """Close each of the files that it was given."""
        for file in self._files:
            file.close()
