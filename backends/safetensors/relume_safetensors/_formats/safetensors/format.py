"""Plain safetensors: one file, or a Hugging Face folder.

A file that relume writes has a manifest among its metadata. Other tools ignore it, and it brings
back the nesting, the ties and the plain values.
"""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from relume import UnsupportedError
from relume.foreign import Span, SpanReader, file_in, loose_record, parsing, read_shards
from relume.plugin import (
    Box,
    Leaf,
    Location,
    Reader,
    Record,
    Team,
    Unreadable,
    decode_manifest,
    encode_manifest,
    foreign_record,
)
from relume_safetensors._formats.header import ALIGNMENT, Tensor, encode_header
from relume_safetensors._formats.safetensors.asides import without_asides
from relume_safetensors._formats.safetensors.folder import INDEX_SUFFIX, is_of_a_rank, main_file
from relume_safetensors._formats.safetensors.ranks import POSITIONS, read_ranks
from relume_safetensors._formats.safetensors.tensors import (
    ALL_TAGS,
    METADATA,
    Contents,
    list_tensors,
)

_MANIFEST = "relume"
_LOOKS_LIKE_MANIFEST = re.compile(r'{"version": \d+, "checksum": ')
_BYTES_AT_ONCE = 16 << 20


class SafetensorsFormat:
    """Reads any safetensors file or folder, and writes one file."""

    def open(self, location: Location, *, trust: bool) -> Reader:
        if name := main_file(location):
            location = file_in(location, name, location)
        files: list[Span] = []
        metadata: dict[str, str] = {}

        def read(shard: Location) -> Contents:
            files.append(Span.open(shard))
            contents = list_tensors(files[-1])
            metadata.update(item for item in contents.metadata.items() if item[0] != _MANIFEST)
            return contents

        if location.names:
            joined = read_ranks(location, read)
            del metadata[POSITIONS]
            return SpanReader(foreign_record(joined, metadata), *files)
        if location.name.endswith(INDEX_SUFFIX):
            arrays = read_shards(location, lambda shard: read(shard).arrays)
            return SpanReader(foreign_record(arrays, metadata), *files)
        contents = read(location)
        if is_of_a_rank(location.name) and POSITIONS in metadata:
            message = f"{location} holds one rank's shards; name its folder to read whole tensors"
            warnings.warn(message, stacklevel=2)
        # Another tool that rewrites a file may keep a stale manifest, but not our padding.
        if not contents.data_start % ALIGNMENT and any(
            key == _MANIFEST or _LOOKS_LIKE_MANIFEST.match(text)
            for key, text in contents.metadata.items()
        ):
            return _OwnReader(files[0], contents)
        return SpanReader(foreign_record(contents.arrays, metadata), *files)

    def write(self, location: Location, record: Record, *, overwrite: bool, team: Team) -> None:
        record = without_asides(record)
        names = _names(record)
        # The widest come first, so that every tensor is aligned.
        leaves, end = sorted(names, key=lambda leaf: -leaf.dtype.itemsize), 0
        tensors = {}
        for leaf in leaves:
            raw_bits = leaf.framework == "torch" and leaf.variant
            if raw_bits or leaf.dtype not in ALL_TAGS:
                raise UnsupportedError(
                    f"{leaf.path} is {raw_bits or leaf.dtype}, which has no place in safetensors; "
                    "convert it, or use the default format"
                )
            start, end = end, end + leaf.nbytes
            tensors[names[leaf]] = Tensor(ALL_TAGS[leaf.dtype], leaf.shape, (start, end))
        metadata = {"format": "pt"} | {
            key: value
            for key, value in record.metadata.items()
            if _is_text(key) and _is_text(value)
        }
        metadata[_MANIFEST] = encode_manifest(record).decode()
        header = encode_header({METADATA: metadata, **tensors})
        with location.staged(overwrite=overwrite) as path, open(path, "wb") as file:
            file.write(header)
            for leaf in leaves:
                for values in _in_parts(record.owner(leaf)):
                    file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


def _is_text(value: object) -> bool:
    return type(value) is str and value.encode(errors="replace").decode() == value


def _names(record: Record) -> dict[Leaf, str]:
    """Join keys with dots, as torch does. Tied names are all written, for strict loaders."""
    names: dict[str, Leaf] = {}
    # A flat file keeps its own names, so the shallowest choose first.
    for leaf in sorted(record.leaves.values(), key=lambda leaf: len(leaf.keys)):
        name = ".".join(map(str, leaf.keys))
        if leaf.name != leaf.path or not _is_text(name):
            name = leaf.name
        while name in names or name == METADATA:
            name += "~"
        names[name] = leaf
    return {leaf: name for name, leaf in names.items()}


def _in_parts(leaf: Leaf) -> Any:
    whole = Box.whole(leaf.shape)
    if leaf.array is None or list(leaf.array.boxes) != [whole]:
        return [leaf.read()]
    return map(leaf.array.get, whole.split(_BYTES_AT_ONCE // leaf.dtype.itemsize))


class _OwnReader(Reader):
    """Reads a file that has a manifest, which gives its tree and its checksums."""

    def __init__(self, file: Span, contents: Contents) -> None:
        self._file = file
        with parsing(file.where):
            record, _ = decode_manifest(contents.metadata[_MANIFEST].encode(), file.where)
            names = _names(record)
            if {name: (leaf.shape, leaf.dtype) for leaf, name in names.items()} != {
                name: (array.shape, array.dtype)
                for name, array in contents.arrays.items()
                if not isinstance(array, Unreadable)
            }:
                raise ValueError("its tensors are not those that were saved")
        arrays = {leaf.name: contents.arrays[name] for leaf, name in names.items()}
        super().__init__(record, lambda leaf: arrays[leaf.name], file.where)
        self.record = loose_record(record)

    def verify(self, leaves: Sequence[Leaf]) -> list[str]:
        chosen, record = set(leaves), self.record
        copies = [
            replace(leaf, checksum=owner.checksum)
            for leaf in record.leaves.values()
            if leaf.tied_to is not None and (owner := record.owner(leaf)) in chosen
        ]
        return super().verify([*leaves, *copies])

    def close(self) -> None:
        super().close()
        self._file.close()
