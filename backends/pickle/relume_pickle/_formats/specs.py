"""The formats of pickle and NumPy, and how each is known by its first bytes."""

import pickletools
import re
import zlib

from relume.plugin import FormatSpec, Location

GZIP = b"\x1f\x8b"
START = b"\x80\x05C\x0drelume pickle0"
END = b"C\x0drelume pickle0."
"""The two ends of a pickle that relume wrote. Each pushes a string and pops it again."""
NPY = b"\x93NUMPY"
_NPZ_START = re.compile(rb"PK\x03\x04.{22}(..)..", re.DOTALL)
"""The header of a zip's first member, as far as its name, and the length of that name."""


def _is_pickle(location: Location) -> int:
    head = location.head
    if head.startswith(GZIP):
        try:
            head = zlib.decompressobj(wbits=31).decompress(head, 4096)
        except zlib.error:
            # It may be a damaged pickle, which opening it will report.
            return 1
    # The first two bytes give the protocol.
    if head[2:].startswith(START[2:]):
        return 100
    if head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        return 20
    if head[:1] in (b"(", b"}", b"]", b"c") and _is_opcodes(head):
        return 10
    return 0


def _is_opcodes(head: bytes) -> bool:
    """Protocols 0 and 1, which were Python 2's default, have no signature."""
    count = 0
    try:
        # pickletools takes a Python 2 string for ASCII, and those of arrays are not.
        for _ in pickletools.genops(head.replace(b"\\x", b"xx")):
            count += 1
    except ValueError:
        # The head may end in the middle of a pickle, so a longer run of opcodes will do.
        return count >= 6
    return count >= 3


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
