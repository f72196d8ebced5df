"""Reads what `torch.save` writes, in its zip layout and in the one before it, by position."""

import struct
from collections.abc import Callable
from copy import copy
from typing import Any, NamedTuple
from zipfile import ZIP_STORED

from relume import UnsupportedError
from relume.foreign import Span, SpanArray, Unpickler, Zip, parsing
from relume_torch._formats.specs import MANIFEST, ZIP_START
from relume_torch._formats.torch.rules import RULES, dtype_named

_DESCRIPTOR = struct.Struct("<4sI")
"""What torch writes straight after a record: a signature, and the CRC."""
_DESCRIPTOR_SIGNATURE = b"PK\x07\x08"


class Archive(NamedTuple):
    """What one file holds: the saved object, and relume's manifest if relume wrote it."""

    tree: Any
    manifest: bytes | None
    has_checksums: bool
    lone_start: int | None = None
    """If it is one tensor whose data follows all that describes it, where that data starts."""


class _Pattern(NamedTuple):
    """An archive of one tensor, without its data."""

    head: bytes
    """All of the file that comes before the data."""
    data_size: int
    array: SpanArray
    """The tensor, with no span."""


class TensorArchives:
    """Reads archives of one tensor each. Those that differ only in their data are parsed once.

    It owns a pattern for each kind and size of archive that it has read, and no open file.
    """

    def __init__(self) -> None:
        self._patterns: dict[object, _Pattern] = {}

    def read(self, file: Span, kind: object) -> Any:
        """`kind` is anything that is likely to be equal for such archives."""
        key = kind, file.size
        if key in self._patterns:
            array = _read_like(self._patterns[key], file)
            if array is not None:
                return array
        archive = read_archive(file, trust=False)
        if archive.lone_start is not None:
            bare = copy(archive.tree)
            # A span would hold its file open.
            del bare.span
            bare.storage = None
            head = file.part(0, archive.lone_start).read()
            self._patterns[key] = _Pattern(head, archive.tree.span.size, bare)
        return archive.tree


def _read_like(pattern: _Pattern, file: Span) -> SpanArray | None:
    """Give the file's tensor, or None if the file does not follow the pattern."""
    start = len(pattern.head)
    if file.part(0, start).read() != pattern.head:
        return None
    descriptor = file.part(start + pattern.data_size, _DESCRIPTOR.size)
    signature, crc = _DESCRIPTOR.unpack(descriptor.read())
    if signature != _DESCRIPTOR_SIGNATURE:
        return None
    array = copy(pattern.array)
    array.span = file.part(start, pattern.data_size, crc=crc or None)
    return array


def read_archive(file: Span, *, trust: bool) -> Archive:
    """Give the saved object, with an `Array` that is yet to be read for each tensor."""

    def load_with_torch() -> object:
        import torch

        return torch.load(file.stream(), map_location="cpu", weights_only=False)

    with parsing(file.where):
        read = _read_zip if file.part(0, 2).read() == ZIP_START else _read_legacy
        return read(file, load_with_torch if trust else None)


def _read_zip(file: Span, trusted: Callable[[], object] | None) -> Archive:
    archive = Zip(file)
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.entries}
    records: dict[str, Span] = {}

    def record(name: str) -> Span:
        if name not in entries:
            raise ValueError(f"it lacks the record {name!r}")
        if name not in records:
            records[name] = archive.member(entries[name])
        return records[name]

    def storage(saved_id: Any) -> SpanArray:
        _, kind, key, _device, count = saved_id
        return _storage(record(f"data/{key}"), kind, count)

    if "byteorder" in entries and record("byteorder").read() != b"little":
        raise _big_endian(file)
    tree = Unpickler(record("data.pkl"), RULES, storage).load(trusted)
    # The comment makes a damaged name of the manifest's record an error.
    is_own = MANIFEST in entries or archive.comment == MANIFEST.encode()
    manifest = record(MANIFEST).read() if is_own else None
    last = max(records, key=lambda name: entries[name].header_offset)
    is_lone = type(tree) is SpanArray and tree.span is records[last]
    is_in_place = is_lone and entries[last].compress_type == ZIP_STORED
    return Archive(
        tree,
        manifest,
        has_checksums=bool(entries["data.pkl"].CRC),
        lone_start=archive.start_of(entries[last]) if is_in_place else None,
    )


def _read_legacy(file: Span, trusted: Callable[[], object] | None) -> Archive:
    """There are five pickles, of which the last lists the storages that then follow."""
    parts, rest = [], file
    for _ in range(5):
        size = Unpickler(rest).size
        parts.append(rest.part(0, size))
        rest = rest.part(size, rest.size - size)
    _, _, system, body, listing = parts
    if not Unpickler(system).load()["little_endian"]:
        raise _big_endian(file)

    # Where a storage starts depends on the dtypes of all before it, which only the body knows.
    widths = {}

    def note_width(saved_id: Any) -> None:
        if saved_id[0] == "storage":
            widths[saved_id[2]] = dtype_named(saved_id[1], file.where).itemsize

    try:
        Unpickler(body, None, note_width).load()
    except UnsupportedError:
        if not trusted:
            raise
        return Archive(trusted(), manifest=None, has_checksums=False)
    # Each storage is its number of elements, in 8 bytes, and then its data.
    spans, start = {}, 0
    for key in Unpickler(listing).load():
        count = int.from_bytes(rest.part(start, 8).read(), "little")
        spans[key] = rest.part(start + 8, count * widths[key])
        start += 8 + spans[key].size

    def storage(saved_id: Any) -> object:
        if saved_id[0] == "module":
            return saved_id[1]
        _, kind, key, _device, count, view = saved_id
        if view is not None:
            _, offset, count = view
            width = widths[key]
            return _storage(spans[key].part(int(offset) * width, int(count) * width), kind, count)
        return _storage(spans[key], kind, count)

    return Archive(
        Unpickler(body, RULES, storage).load(trusted), manifest=None, has_checksums=False
    )


def _storage(span: Span, kind: str, count: int) -> SpanArray:
    array = SpanArray(span, (count,), dtype_named(kind, span.where))
    if count * array.dtype.itemsize != span.size:
        raise ValueError(f"a storage of {count:,} {array.dtype} has {span.size:,} bytes")
    return array


def _big_endian(file: Span) -> UnsupportedError:
    return UnsupportedError(f"{file.where} is big-endian; load it with torch, and save it again")
