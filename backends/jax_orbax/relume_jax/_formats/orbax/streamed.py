"""Decodes a large chunk as a stream, in little more memory than its values take.

TensorStore takes twice that, and Orbax makes one chunk of an array that was not sharded. Only the
encodings that Orbax writes are streamed. TensorStore reads the others, and what does not decode.
"""

import struct
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relume import CorruptError
from relume.foreign import Span
from relume.plugin import Box
from relume_jax._formats.orbax.array_files import ArrayFiles

_Read = Callable[[Box], NDArray[Any]]

_INDEX = struct.Struct("<QQ4x")
"""What ends a Zarr 3 shard of one chunk: that chunk's start, its size, and a CRC of those."""
_READS_OF_A_CHUNK, _LARGEST_READ = 32, 16 << 20
_NOT_AS_ORBAX_WRITES = (
    ValueError,
    LookupError,
    FileNotFoundError,
    NotADirectoryError,
    IsADirectoryError,
)


class _Encoding(NamedTuple):
    """What was done to the little-endian values of a chunk, which are in C order."""

    is_compressed: bool
    has_index: bool


def streaming(
    read: _Read, get_files: Callable[[], ArrayFiles], chunk: tuple[int, ...], dtype: np.dtype[Any]
) -> _Read:
    """Give a `read` for single chunks of an array, which streams those that it can."""
    try:
        # The index is read now, so that a folder which is replaced later gives no mixture.
        files = get_files()
        encoding = _encoding(files.metadata, chunk)
    except _NOT_AS_ORBAX_WRITES:
        return read
    decode = _decompress if encoding.is_compressed else _copy

    def read_chunk(box: Box) -> NDArray[Any]:
        position = [start // side for start, side in zip(box.offset, chunk, strict=True)]
        key = files.chunk_key(position)
        # Someone who installed Orbax without the extra `jax` may lack zstandard.
        with suppress(ImportError, *_NOT_AS_ORBAX_WRITES), closing(files.open(key)) as stored:
            data = _without_index(stored, files.name) if encoding.has_index else stored
            decoded = np.empty(chunk, dtype)
            decode(data, decoded.reshape(-1).view(np.uint8).data)
            # At the array's edge a chunk reaches past the box.
            inside: NDArray[Any] = decoded[box.slices(box)]
            return inside
        return read(box)

    return read_chunk


def _encoding(metadata: dict[str, Any], chunk: tuple[int, ...]) -> _Encoding:
    match metadata:
        case {
            "zarr_format": 2,
            "order": "C",
            "filters": None,
            "dtype": str(dtype),
            "compressor": None | {"id": "zstd"} as compressor,
        } if not dtype.startswith(">"):
            return _Encoding(is_compressed=compressor is not None, has_index=False)
        case {
            "zarr_format": 3,
            "chunk_grid": {"configuration": {"chunk_shape": shard}},
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        } if tuple(shard) == chunk == tuple(sharding["chunk_shape"]):
            index = sharding.get("index_location", "end"), _after_bytes(sharding["index_codecs"])
            later = _after_bytes(sharding["codecs"])
            if index == ("end", ["crc32c"]) and later in ([], ["zstd"]):
                return _Encoding(is_compressed=bool(later), has_index=True)
    raise ValueError("it has another encoding")


def _after_bytes(codecs: list[dict[str, Any]]) -> list[str] | None:
    """Name the codecs that follow the first, if that one gives little-endian bytes."""
    first, *later = codecs
    if first["name"] != "bytes" or first.get("configuration") == {"endian": "big"}:
        return None
    return [codec["name"] for codec in later]


def _without_index(shard: Span, name: str) -> Span:
    size = shard.size - _INDEX.size
    start, listed_size = _INDEX.unpack(shard.part(size, _INDEX.size).read())
    if start == 0 and listed_size > size:
        # TensorStore would read a part of the index as values.
        raise CorruptError(f"{shard.where} is damaged: {name!a} is cut short; use another copy")
    if (start, listed_size) != (0, size):
        raise ValueError("it has another index")
    return shard.part(0, size)


def _copy(data: Span, buffer: memoryview) -> None:
    if data.size != len(buffer):
        raise ValueError("it has another size")
    data.fill(0, buffer)


def _decompress(data: Span, buffer: memoryview) -> None:
    import zstandard

    read_size = min(len(buffer) // _READS_OF_A_CHUNK, _LARGEST_READ)
    stream = zstandard.ZstdDecompressor().stream_reader(
        data.stream(), read_size=read_size, read_across_frames=True
    )
    try:
        while buffer and (count := stream.readinto(buffer)):
            buffer = buffer[count:]
        if buffer or stream.read(1):
            raise ValueError("it has another size")
    except zstandard.ZstdError as error:
        raise ValueError("it is malformed") from error
