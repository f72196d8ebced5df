"""The formats of pickle and NumPy, and how each is known by its first bytes."""

import pickletools
import re
import zlib
from io import BytesIO, StringIO
from typing import Literal

from relume.plugin import FormatSpec, Location

GZIP = b"\x1f\x8b"
_DEFLATED = b"\x08"
START = b"\x80\x05C\x0drelume pickle0"
END = b"C\x0drelume pickle0."
"""The two ends of a pickle that relume wrote. Each pushes a string and pops it again."""
NPY = b"\x93NUMPY"
_NPZ_START = re.compile(rb"PK\x03\x04.{22}(..)..", re.DOTALL)
"""The header of a zip's first member, as far as its name, and the length of that name."""
_OLD_START = re.compile(rb"[(}\]]|c[\w.]+\r?\n[\w.]+\r?\n[pq()]")
"""A container, or a class and what may follow it. Protocols 0 and 1 have no signature."""
_ENOUGH_OPCODES = {"stop": 3, "cut": 6, "fault": 32}
"""How many make a file with no signature a pickle, by what ends them."""


def _is_pickle(location: Location) -> int:
    head = location.head
    if head.startswith(GZIP):
        try:
            head = zlib.decompressobj(wbits=31).decompress(head, 4096)
        except zlib.error:
            # It may be a damaged pickle, which opening it will report.
            return 1 if head.startswith(GZIP + _DEFLATED) else 0
    # The first two bytes give the protocol.
    if head[2:].startswith(START[2:]):
        return 100
    if head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        count, ending = _follow_opcodes(head)
        is_chance = ending == "fault" and count < 4 and b"relume pickle" not in head
        return 0 if is_chance else 20
    if _OLD_START.match(head):
        count, ending = _follow_opcodes(head)
        return 10 if count >= _ENOUGH_OPCODES[ending] else 0
    return 0


def _follow_opcodes(head: bytes) -> tuple[int, Literal["stop", "cut", "fault"]]:
    """Count the opcodes that make sense one after another, and say what ends them.

    Much text and raw data begins with a few by chance, and a long pickle is cut by the head's end.
    """
    # pickletools takes a Python 2 string for ASCII, and those of arrays are not.
    stream, listing = BytesIO(head.replace(b"\\x", b"xx")), StringIO()
    try:
        pickletools.dis(stream, listing)
    except (ValueError, IndexError) as error:
        # It cannot follow a name beyond ASCII either, which is no fault of the pickle.
        is_fault = stream.read(1) and not isinstance(error, UnicodeError)
        return listing.getvalue().count("\n"), "fault" if is_fault else "cut"
    return listing.getvalue().count("\n") - 1, "stop"  # The last line is a summary.


def _is_numpy(location: Location) -> int:
    head = location.head
    if head.startswith(NPY):
        return 50
    if not (header := _NPZ_START.match(head)):
        return 0
    name = head[header.end() :][: int.from_bytes(header[1], "little")]
    return 50 if name.endswith(b".npy") or location.name.endswith(".npz") else 0


FORMATS = (
    FormatSpec(
        name="pickle",
        factory="relume_pickle._formats.pickle.format:PickleFormat",
        capabilities=frozenset({"write", "overwrite", "contract", "checksums", "remote"}),
        recognise=_is_pickle,
        suffixes=(".pkl", ".pickle"),
    ),
    FormatSpec(
        name="numpy",
        factory="relume_pickle._formats.numpy.format:NumpyFormat",
        capabilities=frozenset({"checksums", "remote_read"}),
        recognise=_is_numpy,
        kit="relume_pickle._formats.numpy.kit:NumpyKit",
    ),
)
