"""The files of `numpy.savez`, `numpy.savez_compressed` and `numpy.save`."""

from contextlib import ExitStack
from typing import Any

from relume import UnsupportedError
from relume.foreign import Span, SpanReader, Zip, parsing, read_npy
from relume.plugin import Location, Reader, Record, Team, foreign_record
from relume_pickle._formats.pickle.format import RULES, is_harmless
from relume_pickle._formats.specs import NPY

_LIST_SIGNATURE = b"PK\x01\x02"
_UTF8_NAME = 1 << 11
_LONGEST_DESCRIPTOR = 24
"""What may lie between the data of a member and whatever follows it."""


class NumpyFormat:
    """Reads a `.npz` file as a dict, and a `.npy` file as its array. It cannot write them."""

    def open(self, location: Location, *, trust: bool) -> Reader:
        file = Span.open(location)
        with ExitStack() as on_failure, parsing(location):
            on_failure.callback(file.close)
            if location.head.startswith(NPY):
                reader = SpanReader(foreign_record(_array(file, trust)), file)
            else:
                archive = Zip(file)
                on_failure.callback(archive.close)
                reader = SpanReader(foreign_record(_members(archive, file, trust)), archive)
                reader.checksummed = True
            on_failure.pop_all()
        return reader

    def write(self, location: Location, record: Record, *, overwrite: bool, team: Team) -> None:
        raise UnsupportedError("the format 'numpy' cannot be written; choose another format")


def _array(span: Span, trust: bool) -> Any:
    value, size = read_npy(span, RULES, trust=trust)
    rest = span.part(size, span.size - size)
    if not is_harmless(rest):
        span.fill(0, memoryview(bytearray()))  # Its CRC, if it has one, tells whether it is damage.
        raise UnsupportedError(
            f"{span.where} has {rest.size:,} more bytes after an array than its header says; if "
            "they are only padding, load it with numpy.load, and save it again"
        )
    return value


def _members(archive: Zip, file: Span, trust: bool) -> dict[str, Any]:
    """Give what `numpy.load` would: each array by name, and any other member as its bytes."""
    _require_all_listed(archive, file)
    members = {}
    for entry in archive.entries:
        if entry.is_dir() and not entry.file_size:
            continue
        name, span = entry.filename, archive.member(entry)
        is_array = span.part(0, min(len(NPY), span.size)).read() == NPY
        members[name.removesuffix(".npy")] = _array(span, trust) if is_array else span.read()
    return members


def _require_all_listed(archive: Zip, file: Span) -> None:
    """No CRC covers the list at the end, so a changed bit there could rename or hide a member."""
    end = 0
    for entry in archive.entries:
        start = archive.start_of(entry)
        header = file.part(entry.header_offset, start - entry.header_offset).read()
        encoding = "utf-8" if entry.flag_bits & _UTF8_NAME else "cp437"
        if entry.orig_filename.encode(encoding) not in header:
            raise ValueError(f"it lists {entry.filename!r}, which has another name inside")
        end = max(end, start + entry.compress_size)
    if _LIST_SIGNATURE not in file.part(end, _LONGEST_DESCRIPTOR + len(_LIST_SIGNATURE)).read():
        raise ValueError("the list at the end of its zip lacks a member")
