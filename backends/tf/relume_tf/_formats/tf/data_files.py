"""Reads the numeric tensors of a bundle in parts. TensorFlow's own reader gives only whole ones."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensorflow.core.protobuf.tensor_bundle_pb2 import BundleEntryProto, BundleHeaderProto

from relume import CorruptError
from relume.foreign import ChunkedArray, Span, SpanArray, parsing
from relume.plugin import Box, Location
from relume_tf._formats.tf.table import CompressedError, masked_crc, read_table

_CHECKED_AT_ONCE = 256 << 10
_WHOLE_AXIS = -1


class DataFiles:
    """Owns a bundle's index, and those of its data files that have been read."""

    def __init__(self, prefix: Location, entries: dict[bytes, bytes], count: int) -> None:
        self._prefix, self._entries, self._count = prefix, entries, count
        self._slices = _slices_by_tensor(entries)
        self._files: dict[int, Span] = {}

    @classmethod
    def open(cls, prefix: Location) -> "DataFiles | None":
        """Give None for a bundle that is left to TensorFlow: a compressed or big-endian one."""
        index = prefix.parent / f"{prefix.name}.index"
        try:
            with parsing(index):
                entries = read_table(index.read())
                header = BundleHeaderProto.FromString(entries[b""])
        except CompressedError:
            return None
        if header.endianness != header.LITTLE:
            return None
        return cls(prefix, entries, header.num_shards)

    def array(
        self, key: str, shape: tuple[int, ...], dtype: np.dtype[Any], where: str
    ) -> SpanArray | ChunkedArray:
        """Give a tensor's bytes as an array. Messages call it `where`."""
        with parsing(where):
            entry = BundleEntryProto.FromString(self._entries[key.encode()])
            if not entry.slices:
                return self._stored(entry, shape, dtype, where)
            stored = self._slices.get(key.encode(), [])
            boxes = [_box(extents, shape) for extents in sorted(map(_extents, entry.slices))]
            parts = {
                box: self._stored(BundleEntryProto.FromString(value), box.shape, dtype, where)
                for box, value in zip(boxes, stored, strict=True)
            }
            return ChunkedArray(shape, dtype, boxes, parts.__getitem__)

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def _stored(
        self, entry: Any, shape: tuple[int, ...], dtype: np.dtype[Any], where: str
    ) -> SpanArray:
        if entry.size != prod(shape) * dtype.itemsize:
            raise ValueError(f"{entry.size:,} bytes are not an array {dtype}{list(shape)}")
        span = self._file(entry.shard_id).part(entry.offset, entry.size)
        return _CheckedArray(span, shape, dtype, entry.crc32c, where)

    def _file(self, number: int) -> Span:
        if number not in self._files:
            file = self._prefix.parent / f"{self._prefix.name}.data-{number:05}-of-{self._count:05}"
            if file.size() is None:
                raise CorruptError(f"{file} is missing; use another copy")
            self._files[number] = Span.open(file)
        return self._files[number]


class _CheckedArray(SpanArray):
    """An array whose first read compares the CRC of all of it."""

    def __init__(
        self, span: Span, shape: tuple[int, ...], dtype: np.dtype[Any], crc: int, where: str
    ) -> None:
        super().__init__(span, shape, dtype)
        self._unchecked_crc: int | None = crc
        self._where = where

    def fill(self, box: Box, out: NDArray[Any]) -> None:
        if self._unchecked_crc is not None and masked_crc(self._slabs()) != self._unchecked_crc:
            raise CorruptError(f"{self._where} is damaged: a CRC does not match; use another copy")
        self._unchecked_crc = None
        super().fill(box, out)

    def _slabs(self) -> Iterator[NDArray[np.uint8]]:
        size = self.span.size
        buffer = np.empty(min(size, _CHECKED_AT_ONCE), np.uint8)
        for start in range(0, size, _CHECKED_AT_ONCE):
            self.span.fill(start, (slab := buffer[: size - start]).data)
            yield slab


def _slices_by_tensor(entries: dict[bytes, bytes]) -> dict[bytes, list[bytes]]:
    """A slice's key is a zero, its tensor's name, and then its extents in a code that sorts."""
    slices: dict[bytes, list[bytes]] = {}
    for key, entry in entries.items():
        if key.startswith(b"\0"):
            name, _, _ = key[1:].partition(b"\0\1")
            slices.setdefault(name, []).append(entry)
    return slices


def _extents(part: Any) -> list[tuple[int, int]]:
    return [(e.start, e.length if e.HasField("length") else _WHOLE_AXIS) for e in part.extent]


def _box(extents: list[tuple[int, int]], shape: tuple[int, ...]) -> Box:
    axes = zip(extents, shape, strict=True)
    lengths = [size if length == _WHOLE_AXIS else length for (_, length), size in axes]
    return Box(tuple(start for start, _ in extents), tuple(lengths))
