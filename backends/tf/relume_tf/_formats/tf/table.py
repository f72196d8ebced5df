"""The index of a bundle, which is a table of sorted keys in the layout of LevelDB."""

import struct
from collections.abc import Iterable, Iterator
from io import BytesIO
from typing import Any

import google_crc32c

_FOOTER_BYTES = 48
_TRAILER = struct.Struct("<BI")
"""What follows a block: how it is compressed, and a CRC of the block and that byte."""
_CRC_MASK = 0xA282EAD8


class CompressedError(Exception):
    """A table is compressed, as by early releases of TensorFlow."""


def masked_crc(parts: Iterable[Any]) -> int:
    """Give the CRC-32C of some bytes, rotated and offset as TensorFlow stores it."""
    crc = 0
    for part in parts:
        crc = google_crc32c.extend(crc, part)
    return ((crc >> 15 | crc << 17) + _CRC_MASK) & 0xFFFFFFFF


def read_table(table: bytes) -> dict[bytes, bytes]:
    """Give the entries, in order. Call it inside `parsing`, which reports damage."""
    footer = BytesIO(table[-_FOOTER_BYTES:])
    _varints(footer, 2)  # The place of a block that bundles leave empty.
    places = [BytesIO(place) for _, place in _entries(table, footer)]
    return {key: value for place in places for key, value in _entries(table, place)}


def _entries(table: bytes, place: BytesIO) -> Iterator[tuple[bytes, bytes]]:
    """Give the entries of the block whose start and size come next in `place`."""
    start, size = _varints(place, 2)
    compression, crc = _TRAILER.unpack_from(table, start + size)
    if masked_crc([table[start : start + size + 1]]) != crc:
        raise ValueError("a CRC does not match")
    if compression:
        raise CompressedError
    # A block ends with positions for a binary search, and their number, of four bytes each.
    block = table[start : start + size]
    end = size - 4 * (1 + int.from_bytes(block[-4:], "little"))
    stream, key = BytesIO(block), b""
    while stream.tell() < end:
        shared_with_last_key, rest_of_key, value_size = _varints(stream, 3)
        key = key[:shared_with_last_key] + stream.read(rest_of_key)
        yield key, stream.read(value_size)


def _varints(stream: BytesIO, count: int) -> list[int]:
    numbers = []
    for _ in range(count):
        number = shift = 0
        while (byte := stream.read(1)[0]) & 0x80:
            number, shift = number | (byte & 0x7F) << shift, shift + 7
        numbers.append(number | byte << shift)
    return numbers
