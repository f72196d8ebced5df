"""The keys and values of an Orbax folder, read through `Location`.

TensorStore has no driver for most stores, and its own would take other credentials than fsspec's.
So it only decodes what is fetched here, from memory.
"""

import errno
from io import BytesIO
from threading import Lock
from typing import Any, NamedTuple
from urllib.parse import unquote

import tensorstore as ts

from relume.foreign import Span
from relume.plugin import Location

_MANIFEST = "manifest.ocdbt"


def in_memory(values: dict[str, bytes]) -> Any:
    """Give a new key-value store, which is freed with its last user."""
    store = ts.KvStore.open({"driver": "memory"}).result()
    for key, value in values.items():
        store[key] = value
    return store


def _file(folder: Location, name: str) -> Location:
    if name.startswith("/") or ".." in name.split("/"):
        raise ValueError(f"it names {name!r}, which is outside the folder")
    return folder / name


class LooseValues:
    """The layout in which each value is a file."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder

    def get(self, key: str) -> bytes | None:
        try:
            return _file(self._folder, key).read()
        except FileNotFoundError:
            return None

    def open(self, key: str) -> Span:
        return Span.open(_file(self._folder, key))


class _Range(NamedTuple):
    """Where a node or a value is. The files that a node names are relative to its `base`."""

    base: str
    name: str
    start: int
    size: int

    @classmethod
    def parse(cls, text: str) -> "_Range":
        _, base, name, start, size = text.split(":")
        return cls(unquote(base), unquote(name), int(start), int(size))


class PackedValues:
    """The OCDBT layout, a B-tree of ranges in large files. It reads the index once."""

    def __init__(self, folder: Location) -> None:
        self._folder, self._lock = folder, Lock()
        self._index: dict[bytes, bytes | _Range] | None = None

    def get(self, key: str) -> bytes | None:
        value = self._entries().get(key.encode())
        return self._read(value) if isinstance(value, _Range) else value

    def open(self, key: str) -> Span:
        value = self._entries()[key.encode()]
        if not isinstance(value, _Range):
            return Span.of(BytesIO(value), self._folder)
        return Span.open(_file(self._folder, value.base + value.name)).part(value.start, value.size)

    def _entries(self) -> dict[bytes, bytes | _Range]:
        with self._lock:
            if self._index is None:
                self._index = self._read_index()
            return self._index

    def _read_index(self) -> dict[bytes, bytes | _Range]:
        if (text := LooseValues(self._folder).get(_MANIFEST)) is None:
            raise ValueError(f"{_MANIFEST} is missing")
        manifest = ts.ocdbt.dump(in_memory({_MANIFEST: text})).result()
        root = manifest["versions"][-1]["root"].get("location")
        index: dict[bytes, bytes | _Range] = {}
        if root:
            self._add_node(index, root, b"", manifest["versions"][-1]["root_height"])
        return index

    def _add_node(
        self, index: dict[bytes, bytes | _Range], reference: str, prefix: bytes, height: int
    ) -> None:
        place = _Range.parse(reference)
        # In memory the node is a file of its own, so it starts at 0.
        at_start = f"{reference.rsplit(':', 2)[0]}:0:{place.size}"
        file = in_memory({place.base + place.name: self._read(place)})
        node = ts.ocdbt.dump(file, at_start).result()
        if node["height"] != height:
            raise ValueError("its index is not a tree")
        for entry in node["entries"]:
            if height:
                below = prefix + entry["subtree_common_prefix"]
                self._add_node(index, entry["location"], below, height - 1)
            elif "inline_value" in entry:
                index[prefix + entry["key"]] = entry["inline_value"]
            else:
                index[prefix + entry["key"]] = _Range.parse(entry["indirect_value"])

    def _read(self, place: _Range) -> bytes:
        file = _file(self._folder, place.base + place.name)
        try:
            data = file.read(place.start, place.size)
        except FileNotFoundError:
            raise ValueError(f"{place.base + place.name} is missing") from None
        if len(data) == place.size:
            return data
        # A reply that is cut short is damage only if the object itself is.
        if (file.size() or 0) >= place.start + place.size:
            raise OSError(errno.EIO, f"{file} sent {len(data):,} bytes of {place.size:,}")
        raise ValueError(f"{place.base + place.name} is cut short")


Values = LooseValues | PackedValues
