"""Streams this rank's boxes into one data file: pack a window, hash its blocks, write it."""

from contextlib import closing
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64_hexdigest

from relume.plugin import Array, Box, Leaf, Location, run_in_threads
from relume_safetensors._formats.header import describe, encode_header
from relume_safetensors._formats.relume.buffers import Buffers
from relume_safetensors._formats.relume.disk import DiskSink
from relume_safetensors._formats.relume.layout import WINDOW, DataFile, blocks
from relume_safetensors._formats.relume.remote import remote_sink
from relume_safetensors._formats.relume.reports import Report

_Tensors = dict[str, tuple[Leaf, Box]]
"""The boxes of one file, by their names in its header."""


class _Piece(msgspec.Struct):
    """A box and its range in the file. `checksums` gains each block by its start."""

    array: Array
    box: Box
    start: int
    stop: int
    checksums: dict[int, str]

    def joined_checksums(self) -> str:
        return "".join([self.checksums[start] for start in sorted(self.checksums)])


class _Block(msgspec.Struct):
    """A piece's part of one window."""

    piece: _Piece
    start: int
    stop: int


class _Header(Array):
    """A header's bytes as an array, so that they are written and hashed as any piece is."""

    def get(self, box: Box) -> Any:
        return np.frombuffer(self.value, np.uint8)[box.slices()]


def write_data(location: Location, stored: list[Leaf]) -> Report:
    """Write this rank's boxes, each under the path of its leaf."""
    mine = [(leaf, box) for leaf in stored for box in leaf.boxes if 0 not in box.shape]
    if not mine:
        return Report.of(None, [], [], [])
    return _write_tensors(
        location, {_tensor_name(leaf, box): (leaf, box) for leaf, box in mine}, {}
    )


def write_named(location: Location, weights: dict[str, Leaf]) -> Report:
    """Write whole leaves under the given names, as Hugging Face's loaders expect them."""
    tensors = {name: (leaf, Box.whole(leaf.shape)) for name, leaf in weights.items()}
    return _write_tensors(location, tensors, {"__metadata__": {"format": "pt"}})


def _tensor_name(leaf: Leaf, box: Box) -> str:
    is_whole = box.shape == leaf.shape and leaf.name != "__metadata__"
    return leaf.name if is_whole else f"{leaf.name}%at{list(box.offset)}"


def _write_tensors(location: Location, tensors: _Tensors, preamble: dict[str, Any]) -> Report:
    # With the widest dtypes first, every element is aligned and none straddles two windows.
    tensors = dict(sorted(tensors.items(), key=lambda entry: -entry[1][0].dtype.itemsize))
    header, pieces = _lay_out(tensors, preamble)
    _write(location, [header, *pieces])
    filled = [piece for piece in pieces if piece.box.size]
    return Report.of(
        DataFile(location.name, pieces[-1].stop, header.stop, header.joined_checksums()),
        [leaf.name for leaf, box in tensors.values() if box.size],
        [(piece.start, *piece.box.offset, *piece.box.shape) for piece in filled],
        [piece.joined_checksums() for piece in filled],
    )


def _lay_out(tensors: _Tensors, preamble: dict[str, Any]) -> tuple[_Piece, list[_Piece]]:
    entries, size = {}, 0
    for name, (leaf, box) in tensors.items():
        start, size = size, size + box.size * leaf.dtype.itemsize
        entries[name] = describe(leaf.dtype, box.shape, start, size)
    text = encode_header(preamble | entries)
    header, base = _Header((len(text),), np.dtype(np.uint8), text), len(text)
    pieces = [
        _Piece(leaf.array, box, base + entry.data_offsets[0], base + entry.data_offsets[1], {})  # type: ignore[arg-type]
        for (leaf, box), entry in zip(tensors.values(), entries.values(), strict=True)
    ]
    return _Piece(header, header.boxes[0], 0, base, {}), pieces


def _write(location: Location, pieces: list[_Piece]) -> None:
    size = pieces[-1].stop
    windows: list[list[_Block]] = [[] for _ in range(0, size, WINDOW)]
    for piece in pieces:
        for start, stop in blocks(piece.start, piece.stop):
            windows[start // WINDOW].append(_Block(piece, start, stop))

    buffers = Buffers()

    def write_window(window: list[_Block]) -> None:
        base = window[0].start
        with buffers.borrowed() as buffer:
            for block in window:
                data = buffer[block.start - base : block.stop - base]
                _pack(block.piece, block.start, data)
                block.piece.checksums[block.start] = xxh3_64_hexdigest(data)
            sink.write(base, buffer[: window[-1].stop - base])

    sink = remote_sink(location, size) if location.fs else DiskSink(location, size)
    with closing(sink):
        run_in_threads(write_window, windows, sink.threads)
        sink.finish()


def _pack(piece: _Piece, start: int, block: memoryview) -> None:
    array, box, dtype = piece.array, piece.box, piece.array.dtype
    if len(block) == piece.stop - piece.start:
        np.ndarray(box.shape, dtype, block)[...] = array.get(box)
        return
    first, offset = (start - piece.start) // dtype.itemsize, 0
    for part in box.span(first, first + len(block) // dtype.itemsize):
        np.ndarray(part.shape, dtype, block, offset)[...] = array.get(part)
        offset += part.size * dtype.itemsize
