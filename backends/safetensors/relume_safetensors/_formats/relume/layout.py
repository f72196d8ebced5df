"""Where the data is: what the manifest says of each file, and how blocks follow from offsets."""

from collections.abc import Iterator
from typing import Annotated

import msgspec

from relume import UnsupportedError
from relume.plugin import Box
from relume_safetensors._formats.relume.names import check_file_names

WINDOW = 4 << 20
"""Files are written and read in windows of this size. A block is a piece's part of one window."""
CHECKSUM_DIGITS = 16
MAX_MANIFEST = 2 << 30
Places = dict[int, memoryview]
"""Memory of a target that bytes may be read straight into, by their start in a file, in order."""
Key = tuple[str, Box]
"""What a piece is from one save to the next: the name of its leaf, and its box."""
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**58)]


class DataFile(msgspec.Struct, gc=False):
    """What the manifest says of one data file."""

    name: str
    size: Count
    header_size: Count
    header_checksums: str


class Stored(msgspec.Struct, gc=False):
    """A piece's range in its file, and the checksums of its blocks."""

    start: int
    stop: int
    checksums: str

    def blocks(self) -> list[tuple[int, int, str]]:
        """Give each block's start, stop and checksum."""
        return [
            (*span, self.checksums[i * CHECKSUM_DIGITS : (i + 1) * CHECKSUM_DIGITS])
            for i, span in enumerate(blocks(self.start, self.stop))
        ]


class Written(msgspec.Struct):
    """One data file, and the pieces in it that are not empty."""

    file: DataFile
    pieces: dict[Key, Stored]


class Pieces(msgspec.Struct, array_like=True, gc=False):
    """The stored boxes of one leaf. A job of many ranks has millions, so they are kept flat."""

    rows: list[Count]
    """For each piece: its file's index, its start in that file, its offset, and its shape."""
    checksums: str
    """Those of all its blocks, piece after piece."""


class Attachment(msgspec.Struct, frozen=True):
    """One of the `files` of a save."""

    name: str
    size: Count
    checksum: str


class Claim(msgspec.Struct):
    """The `files` of one save. It is in the manifest, and in a file that outlasts the manifest."""

    token: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]
    files: list[Attachment]

    def __post_init__(self) -> None:
        # A forged name must never lead a reader, or a removal, out of the folder.
        try:
            check_file_names(self.names)
        except UnsupportedError as error:
            raise ValueError(str(error)) from error

    @property
    def names(self) -> list[str]:
        return [file.name for file in self.files]


class Storage(msgspec.Struct):
    """This format's own part of a manifest."""

    files: list[DataFile]
    pieces: list[msgspec.Raw]
    """The `Pieces` of each stored leaf in the order of the tree, decoded only when needed."""
    attached: Claim | None = None


def blocks(start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Cut a range of a file at each multiple of the window."""
    while start < stop:
        end = min(stop, start - start % WINDOW + WINDOW)
        yield start, end
        start = end
