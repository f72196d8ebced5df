"""A record as bytes, sealed with a version and a checksum. Every format shares this one check."""

import struct
from typing import Any

import msgspec
from xxhash import xxh3_64_hexdigest

from relume._contracts.version import require_readable, version_to_write
from relume._data.boxes import Box
from relume._data.digests import checksum, checksum_of
from relume._data.errors import CorruptError
from relume._data.record import Record
from relume._formats.codec import Decoder, encode

_MALFORMED = (
    ArithmeticError,
    LookupError,
    RecursionError,
    SyntaxError,
    SystemError,
    TypeError,
    ValueError,
    msgspec.MsgspecError,
    struct.error,
)
"""What the decoders raise for text that is not a manifest."""


class _Versioned(msgspec.Struct):
    """The one field that every version of a manifest has."""

    version: int | float | str


class _Body(msgspec.Struct):
    """The other fields of version 1."""

    checksum: str
    metadata: Any
    tree: Any
    storage: msgspec.Raw


def _seal(version: int, body: bytes | memoryview) -> bytes:
    """Give the text that precedes a body. Its length depends on the version alone."""
    return f'{{"version": {version}, "checksum": "{xxh3_64_hexdigest(body)}", '.encode()


def encode_manifest(record: Record, storage: object = None, *, checksums: bool = True) -> bytes:
    """Give the JSON text that keeps a record's whole contract. A format stores it by the arrays.

    `storage` is any JSON value that the format wants back. `checksums` reads each stored leaf to
    add its checksum, which `Reader` then verifies; turn it off if the format has its own.
    """
    for leaf in record.stored:
        if checksums and leaf.array is not None:
            whole = Box.whole(leaf.shape)
            if list(leaf.array.boxes) == [whole]:
                leaf.checksum = checksum_of(leaf.array, [whole])
            else:
                leaf.checksum = checksum([leaf.read()])
    parts = {"metadata": encode(record.metadata), "tree": encode(record.tree), "storage": storage}
    # With no line ending, a manifest survives tools that convert them, such as git on Windows.
    body = msgspec.json.encode(parts).removeprefix(b"{")
    return _seal(version_to_write(record), body) + body


def decode_manifest(data: bytes, where: object, storage: Any = Any) -> tuple[Record, Any]:
    """Check a manifest, and give its record and its storage, decoded as the msgspec type given."""
    try:
        # The version comes first, because a later one may checksum in another way.
        version = require_readable(msgspec.json.decode(data, type=_Versioned).version, where)
        start = len(_seal(version, b""))
        if data[:start] != _seal(version, memoryview(data)[start:]):
            raise ValueError("its checksum does not match its content")
        body = msgspec.json.decode(data, type=_Body)
        decoder = Decoder()
        record = Record(decoder.decode(body.tree), decoder.leaves, Decoder().decode(body.metadata))
        record.identity = body.checksum
        return record, msgspec.json.decode(body.storage, type=storage)
    except _MALFORMED as error:
        cause = ascii(str(error)[:200])[1:-1]
        raise CorruptError(f"{where} is damaged: {cause}; use another copy") from error
