"""Decodes a large chunk as a stream, a slab at a time.

TensorStore holds a chunk twice, and Orbax makes one chunk of an array that was not sharded. Only
the encodings of Orbax and T5X are streamed. TensorStore reads the others, and a chunk that is lost.
"""

import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from gzip import BadGzipFile, GzipFile
from importlib.util import find_spec
from io import BufferedIOBase
from typing import Any, NamedTuple

import numpy as np

from relume import CorruptError
from relume.foreign import Span
from relume.plugin import Box
from relume_jax._formats.orbax.array_files import ArrayFiles
from relume_jax._formats.orbax.decoded import Slabs

_Decode = Callable[[Box], Slabs]

_INDEX = struct.Struct("<QQ4x")
"""What ends a Zarr 3 shard of one chunk: that chunk's start, its size, and a CRC of those."""
_SLABS_OF_A_CHUNK, _LARGEST_SLAB = 32, 16 << 20
_NOT_AS_ORBAX_WRITES = (
    ValueError,
    LookupError,
    FileNotFoundError,
    NotADirectoryError,
    IsADirectoryError,
)


class _Encoding(NamedTuple):
    """What was done to the little-endian values of a chunk, which are in C order."""

    compressor: str | None
    has_index: bool


def streaming(
    whole: _Decode,
    get_files: Callable[[], ArrayFiles],
    chunk: tuple[int, ...],
    dtype: np.dtype[Any],
) -> _Decode:
    """Give a decoder of single chunks, which leaves to `whole` those that it cannot stream."""
    try:
        # The index is read now, so that a folder which is replaced later gives no mixture.
        files = get_files()
        encoding = _encoding(files.metadata, chunk)
    except _NOT_AS_ORBAX_WRITES:
        return whole
    # Someone who installed Orbax without the extra `jax` may lack zstandard.
    if encoding.compressor == "zstd" and not find_spec("zstandard"):
        return whole

    def decode(box: Box) -> Slabs:
        position = [start // side for start, side in zip(box.offset, chunk, strict=True)]
        try:
            stored = files.open(files.chunk_key(position))
            data = _without_index(stored, files.name) if encoding.has_index else stored
        except _NOT_AS_ORBAX_WRITES:
            yield from whole(box)
            return
        with closing(stored):
            for slab, values in _slabs(data, encoding, Box(box.offset, chunk), dtype):
                # At the array's edge a chunk reaches past the box.
                if inside := slab.intersect(box):
                    yield inside, values[inside.slices(slab)]

    return decode


def _encoding(metadata: dict[str, Any], chunk: tuple[int, ...]) -> _Encoding:
    match metadata:
        case {
            "zarr_format": 2,
            "order": "C",
            "filters": None,
            "dtype": str(dtype),
            "compressor": None | {"id": "zstd" | "gzip"} as compressor,
        } if not dtype.startswith(">"):
            return _Encoding(compressor=compressor["id"] if compressor else None, has_index=False)
        case {
            "zarr_format": 3,
            "chunk_grid": {"configuration": {"chunk_shape": shard}},
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        } if tuple(shard) == chunk == tuple(sharding["chunk_shape"]):
            index = sharding.get("index_location", "end"), _after_bytes(sharding["index_codecs"])
            later = _after_bytes(sharding["codecs"])
            if index == ("end", ["crc32c"]) and later in ([], ["zstd"]):
                return _Encoding(compressor=later[0] if later else None, has_index=True)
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


def _slabs(data: Span, encoding: _Encoding, chunk: Box, dtype: np.dtype[Any]) -> Slabs:
    """Give all of a chunk. Some damage shows only after the last slab, as a `ValueError`."""
    elements = min(chunk.size // _SLABS_OF_A_CHUNK + 1, _LARGEST_SLAB // dtype.itemsize)
    # Rows stay whole if they can, since the last axis may be the bytes of one value.
    elements = elements // chunk.shape[-1] * chunk.shape[-1] or elements
    buffer = np.empty(elements * dtype.itemsize, np.uint8)
    with _decompressed(data, encoding.compressor, buffer.size) as stream:
        for slab in chunk.split(elements):
            raw = buffer[: slab.size * dtype.itemsize]
            _read_exactly(stream, raw.data)
            if dtype == np.bool_ and raw.max() > 1:
                raise ValueError("a boolean is neither 0 nor 1")
            yield slab, raw.view(dtype).reshape(slab.shape)
        if stream.read(1):
            raise ValueError("a chunk is too long")


def _read_exactly(stream: BufferedIOBase, buffer: memoryview) -> None:
    while buffer and (count := stream.readinto(buffer)):
        buffer = buffer[count:]
    if buffer:
        raise ValueError("a chunk is cut short")


@contextmanager
def _decompressed(data: Span, compressor: str | None, read_size: int) -> Iterator[Any]:
    """Give a stream of a chunk's bytes, and turn its complaints into a `ValueError`."""
    stream: Any = data.stream()
    complaints: tuple[type[Exception], ...] = ()
    if compressor == "gzip":
        stream, complaints = GzipFile(fileobj=stream), (BadGzipFile, EOFError, zlib.error)
    elif compressor == "zstd":
        from zstandard import ZstdDecompressor, ZstdError

        stream = ZstdDecompressor().stream_reader(stream, read_size, read_across_frames=True)
        complaints = (ZstdError,)
    try:
        yield stream
    except complaints as error:
        raise ValueError(str(error)) from error
