"""Finds the stored pieces that a box needs, and refuses a manifest that does not add up."""

from math import prod
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from relume import CorruptError
from relume.plugin import Box, Leaf, Record, tiles
from relume_safetensors._formats.relume.layout import CHECKSUM_DIGITS, WINDOW, Pieces, Storage
from relume_safetensors._formats.relume.names import token_of

_decode = msgspec.json.Decoder(Pieces).decode


class Piece(msgspec.Struct):
    """A stored box: its file, its range in that file, and the checksums of its blocks."""

    file: int
    start: int
    stop: int
    box: Box
    checksums: str


class PieceIndex:
    """The pieces of one manifest. Those of a leaf are decoded and checked when first asked for."""

    def __init__(self, record: Record, storage: Storage, where: object) -> None:
        self._files, self._where = storage.files, where
        stored = record.stored
        if len(stored) != len(storage.pieces) or not all(
            token_of(file.name) for file in self._files
        ):
            raise self._malformed("its list of files")
        if sum(map(attrgetter("nbytes"), stored)) > sum(file.size for file in self._files):
            raise self._malformed("the size of its leaves")
        self._raw = dict(zip(stored, storage.pieces, strict=True))
        self._sizes = np.array([file.size for file in self._files], np.int64)
        self._found: dict[tuple[Leaf, Box], list[Piece]] = {}
        self._only: dict[Leaf, Piece] = {}
        self._tables: dict[Leaf, tuple[np.ndarray, np.ndarray, str]] = {}

    def overlapping(self, leaf: Leaf, box: Box) -> list[Piece]:
        if 0 in box.shape:
            return []
        if only := self._only.get(leaf) or self._load(leaf, box):
            return [only]
        if (found := self._found.get((leaf, box))) is None:
            rows, axes = self._tables[leaf][0], len(leaf.shape)
            offsets, shapes = rows[:, 2 : 2 + axes], rows[:, 2 + axes :]
            overlap = (offsets < np.add(box.offset, box.shape)) & (offsets + shapes > box.offset)
            found = self._found[leaf, box] = self._chosen(leaf, overlap.all(axis=1))
        return found

    def in_files(self, leaf: Leaf, files: range) -> list[Piece]:
        if 0 in leaf.shape:
            return []
        if only := self._only.get(leaf) or self._load(leaf, Box.whole(leaf.shape)):
            return [only] if only.file in files else []
        numbers = self._tables[leaf][0][:, 0]
        return self._chosen(leaf, (numbers >= files.start) & (numbers < files.stop))

    def _load(self, leaf: Leaf, wanted: Box) -> Piece | None:
        """Give a leaf's piece if it has only one, and otherwise see that it has its table."""
        if leaf in self._tables:
            return None
        try:
            pieces = _decode(self._raw[leaf])
            if len(pieces.rows) == 2 + 2 * len(leaf.shape):
                only = self._only[leaf] = self._only_piece(leaf, pieces, wanted)
                return only
            self._tables[leaf] = self._table(leaf, pieces)
        except (ValueError, IndexError, msgspec.MsgspecError) as error:
            raise self._malformed(f"where {leaf.name} is") from error
        return None

    def _chosen(self, leaf: Leaf, is_chosen: np.ndarray) -> list[Piece]:
        (rows, ends, checksums), axes = self._tables[leaf], len(leaf.shape)
        found = []
        for index in np.flatnonzero(is_chosen).tolist():
            file, start, *place = rows[index].tolist()
            held = Box(tuple(place[:axes]), tuple(place[axes:]))
            stop = start + held.size * leaf.dtype.itemsize
            found.append(Piece(file, start, stop, held, checksums[ends[index] : ends[index + 1]]))
        return found

    def _only_piece(self, leaf: Leaf, pieces: Pieces, wanted: Box) -> Piece:
        whole = wanted if wanted.shape == leaf.shape else Box.whole(leaf.shape)
        file, start, *place = pieces.rows
        width = leaf.dtype.itemsize
        stop = start + prod(leaf.shape) * width
        if place != [*whole.offset, *whole.shape] or stop > self._files[file].size:
            raise ValueError
        if start % width or len(pieces.checksums) != _digits(start, stop):
            raise ValueError
        return Piece(file, start, stop, whole, pieces.checksums)

    def _table(self, leaf: Leaf, pieces: Pieces) -> tuple[np.ndarray, np.ndarray, str]:
        axes, width = len(leaf.shape), leaf.dtype.itemsize
        rows = np.array(pieces.rows, np.int64).reshape(-1, 2 + 2 * axes)
        starts, shapes = rows[:, 1], rows[:, 2 + axes :]
        if not shapes.all() or not tiles(leaf.shape, rows[:, 2 : 2 + axes], shapes):
            raise ValueError
        stops = starts + shapes.prod(axis=1) * width
        ends = np.concatenate([[0], np.cumsum(_digits(starts, stops))])
        if (stops > self._sizes[rows[:, 0]]).any() or (starts % width).any():
            raise ValueError
        if ends[-1] != len(pieces.checksums):
            raise ValueError
        return rows, ends, pieces.checksums

    def _malformed(self, what: str) -> CorruptError:
        return CorruptError(f"{self._where} is damaged: it is wrong about {what}; use another copy")


def _digits(start: Any, stop: Any) -> Any:
    return ((stop - 1) // WINDOW - start // WINDOW + 1) * CHECKSUM_DIGITS
