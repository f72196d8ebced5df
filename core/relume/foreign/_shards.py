"""A checkpoint in several files, with an index that says which file holds each array."""

import json
from collections.abc import Callable, Mapping
from pathlib import PureWindowsPath
from typing import Any

import msgspec

from relume import CorruptError, UnsupportedError
from relume.foreign._span import parsing
from relume.plugin import Location

_MAX_INDEX = 100_000_000


class _Index(msgspec.Struct):
    """The part of an index that names the file of each array."""

    weight_map: dict[str, str]


def file_in(folder: Location, name: str, named_by: object) -> Location:
    """Find a file that another names. The name must stay in the folder, though a link may not."""
    # Windows knows every separator and every kind of root that POSIX does.
    path = PureWindowsPath(name)
    if path.anchor or ".." in path.parts or not name.isprintable() or len(name.encode()) > 255:
        raise CorruptError(f"{named_by} names {name[:200]!a}, which is not a file in its folder")
    if (size := (file := folder / name).size()) is None:
        raise CorruptError(f"{file} is missing, though {named_by} names it; copy it too")
    if not size:
        raise CorruptError(f"{file} is an empty file; its save or its download was cut short")
    if size < 1024 and file.head.startswith(b"version https://git-lfs"):
        raise CorruptError(f"{file} is a Git LFS pointer, not the file; run `git lfs pull`")
    return file


def read_shards(index: Location, read: Callable[[Location], Mapping[str, Any]]) -> dict[str, Any]:
    """Unite the files that a Hugging Face index names. `read` gives one file's arrays by name."""
    if (index.size() or 0) > _MAX_INDEX:
        raise UnsupportedError(f"{index} is over the limit of {_MAX_INDEX:,} bytes for an index")
    with parsing(index):
        content = json.loads(index.read(), object_pairs_hook=_without_repeats)
        files = msgspec.convert(content, _Index).weight_map
        if not files:
            raise ValueError("its weight_map is empty")
    shards = {
        file: read(file_in(index.parent, file, index)) for file in dict.fromkeys(files.values())
    }
    for name, file in files.items():
        if not isinstance(shards[file], Mapping) or name not in shards[file]:
            raise CorruptError(f"{index} says that {file} holds {name!a}, and it does not")
    for file, arrays in shards.items():
        if unlisted := [name for name in arrays if name not in files]:
            raise CorruptError(f"{file} holds {unlisted[0]!a}, which {index} does not list")
    return {name: shards[file][name] for name, file in files.items()}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if (first := found.setdefault(key, value)) is not value and first != value:
            raise ValueError(f"it gives {key!r} twice")
    return found
