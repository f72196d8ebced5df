"""The folder of DCP's `HuggingFaceStorageWriter`, in which each rank's files hold its shards."""

from collections.abc import Callable

import msgspec

from relume import CorruptError, UnsupportedError
from relume.foreign import ChunkedArray, SpanArray, file_in, parsing
from relume.plugin import Box, Location, Unreadable
from relume_safetensors._formats.safetensors.folder import files_by_rank
from relume_safetensors._formats.safetensors.tensors import Contents

POSITIONS = "DCP_SHARDING_INFO"
"""The entry of a file's metadata that says where each of its tensors belongs."""


def read_ranks(folder: Location, read: Callable[[Location], Contents]) -> dict[str, ChunkedArray]:
    """Put the shards together. No file gives a whole shape, so that is as far as they reach."""
    by_rank = files_by_rank(folder)
    if absent := set(range(1, len(by_rank) + 1)) - by_rank.keys():
        raise CorruptError(f"{folder} lacks the files of shard {min(absent)}; copy them too")
    shards: dict[str, dict[Box, SpanArray]] = {}
    with parsing(folder):
        for file in (name for names in by_rank.values() for name in names):
            contents = read(file_in(folder, file, folder))
            positions = msgspec.json.decode(contents.metadata[POSITIONS])
            for name, array in contents.arrays.items():
                if isinstance(array, Unreadable):
                    raise UnsupportedError(
                        f"{folder} holds {name[:200]!a} in a dtype that this release of relume "
                        "does not know; convert it with the tool that wrote it"
                    )
                offset = msgspec.convert(positions[name]["saved_offsets"], tuple[int, ...])
                shards.setdefault(name, {})[Box(offset, array.shape)] = array
        return {name: _joined(name, parts) for name, parts in shards.items()}


def _joined(name: str, parts: dict[Box, SpanArray]) -> ChunkedArray:
    dtype, *others = {array.dtype for array in parts.values()}
    if others:
        raise ValueError(f"the shards of {name!r} have different dtypes")
    chunks = [box for box in parts if box.size]
    ends = [map(sum, zip(*box, strict=True)) for box in chunks or parts]
    shape = tuple(map(max, zip(*ends, strict=True)))
    return ChunkedArray(shape, dtype, chunks, parts.__getitem__)
