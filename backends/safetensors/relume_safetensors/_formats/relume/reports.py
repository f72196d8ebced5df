"""What each rank tells rank 0 of its data files, and the manifest's table that follows from it.

A thousand ranks have a million pieces, so the table is put together in arrays.
"""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from relume.plugin import Leaf
from relume_safetensors._formats.relume.layout import CHECKSUM_DIGITS, DataFile, Pieces, Written

_NUMBER = np.dtype("<i8")
_decode_names = msgspec.msgpack.Decoder(list[str]).decode
_decode_file = msgspec.msgpack.Decoder(DataFile).decode


class Report(NamedTuple):
    """The pieces of one file, in their order. A steady run changes only the last two parts."""

    names: bytes
    """Of each piece's leaf."""
    rows: bytes
    """Each piece's start, offset and shape."""
    block_counts: bytes
    checksums: bytes
    file: bytes

    @classmethod
    def of(cls, written: Written) -> "Report":
        pieces = written.pieces
        rows = ((stored.start, *box.offset, *box.shape) for (_, box), stored in pieces.items())
        checksums = [stored.checksums for stored in pieces.values()]
        counts = [len(text) // CHECKSUM_DIGITS for text in checksums]
        return cls(
            names=msgspec.msgpack.encode([name for name, _ in pieces]),
            rows=np.fromiter(chain.from_iterable(rows), _NUMBER).tobytes(),
            block_counts=np.array(counts, _NUMBER).tobytes(),
            checksums="".join(checksums).encode(),
            file=msgspec.msgpack.encode(written.file),
        )

    @property
    def data_file(self) -> DataFile:
        file: DataFile = _decode_file(self.file)
        return file


def message_of(files: list[Written]) -> list[bytes]:
    """Give what a rank sends rank 0: the parts of each file's report, one after the other."""
    return [part for written in files for part in Report.of(written)]


def reports_in(message: list[bytes]) -> list[Report]:
    width = len(Report._fields)
    return [Report(*message[start : start + width]) for start in range(0, len(message), width)]


def storage_of(reports: Sequence[Report], stored: list[Leaf]) -> dict[str, Any]:
    """Give the format's part of the manifest: the files, and the pieces of each stored leaf."""
    number_of = {leaf.name: number for number, leaf in enumerate(stored)}.__getitem__
    by_file = [np.fromiter(map(number_of, _decode_names(r.names)), _NUMBER) for r in reports]
    leaves = np.concatenate([np.empty(0, _NUMBER), *by_file])
    files = np.repeat(np.arange(len(reports)), [len(own) for own in by_file])

    widths = np.array([1 + 2 * len(leaf.shape) for leaf in stored], _NUMBER)[leaves]
    rows = np.frombuffer(b"".join(report.rows for report in reports), _NUMBER)
    rows = np.insert(rows, np.cumsum(widths) - widths, files)
    rows, row_ends = _by_leaf(rows, widths + 1, leaves, len(stored))

    counts = np.frombuffer(b"".join(report.block_counts for report in reports), _NUMBER)
    blocks = np.frombuffer(b"".join(r.checksums for r in reports), f"V{CHECKSUM_DIGITS}")
    blocks, block_ends = _by_leaf(blocks, counts, leaves, len(stored))

    numbers, text = rows.tolist(), blocks.tobytes().decode()
    pieces = [
        Pieces(numbers[start:stop], text[first * CHECKSUM_DIGITS : last * CHECKSUM_DIGITS])
        for (start, stop), (first, last) in zip(
            pairwise(row_ends), pairwise(block_ends), strict=True
        )
    ]
    return {"files": [report.data_file for report in reports], "pieces": pieces}


def _by_leaf(
    items: NDArray[Any], lengths: NDArray[Any], leaves: NDArray[Any], leaf_count: int
) -> tuple[NDArray[Any], list[int]]:
    """Sort the pieces' runs of items by leaf. Also give 0, and then where each leaf's items end."""
    order = np.argsort(leaves, kind="stable")
    starts, sorted_lengths = np.cumsum(lengths) - lengths, lengths[order]
    bounds = np.concatenate([[0], np.cumsum(sorted_lengths)])
    taken = np.repeat(starts[order] - bounds[:-1], sorted_lengths) + np.arange(len(items))
    first_pieces = np.searchsorted(leaves[order], np.arange(leaf_count + 1))
    return items[taken], bounds[first_pieces].tolist()
