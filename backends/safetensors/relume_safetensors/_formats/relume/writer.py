"""Streams boxes into one data file: take a window, hash its blocks, write it."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any, Protocol

import msgspec
import numpy as np
from xxhash import xxh3_64_hexdigest

from relume.plugin import Array, Box, Leaf, Location, run_in_threads
from relume_safetensors._formats.header import ALIGNMENT, describe, encode_header
from relume_safetensors._formats.relume.buffers import Buffers, window_buffer
from relume_safetensors._formats.relume.devices import Copy, copy_from_devices, pinned
from relume_safetensors._formats.relume.disk import DiskSink
from relume_safetensors._formats.relume.layout import (
    WINDOW,
    DataFile,
    Key,
    Stored,
    Written,
    blocks,
)
from relume_safetensors._formats.relume.remote import remote_sink

Tensors = dict[str, tuple[Leaf, Box]]
"""The boxes of one file, by their names in its header."""
_WINDOWS_FOR_A_THREAD = 4
"""Of those that devices fill between two waits."""
_SMALL_PIECE = 16 << 10


class Staged(Protocol):
    """The host copy that a background save is written from. It does not change meanwhile."""

    @property
    def memory(self) -> memoryview:
        """It starts at a multiple of the page size."""

    @property
    def starts(self) -> Mapping[Key, int]:
        """Where each box that is in `memory` starts."""

    @property
    def versions(self) -> Mapping[Key, object]:
        """A box whose version is the same as in an earlier save has the same bytes."""


class _Piece(msgspec.Struct):
    """A box and its range in the file. `checksums` gains each block by its start."""

    name: str | None
    """Of its leaf. The header has none."""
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


_Window = list[_Block]


class _Sink(Protocol):
    threads: int

    def write(self, start: int, data: memoryview) -> None: ...


class _Header(Array):
    """A header's bytes as an array, so that they are written and hashed as any piece is."""

    def get(self, box: Box) -> Any:
        return np.frombuffer(self.value, np.uint8)[box.slices()]


def tensors_of(stored: list[Leaf]) -> Tensors:
    """Name this rank's boxes, each by the path of its leaf."""
    mine = ((leaf, box) for leaf in stored for box in leaf.boxes if 0 not in box.shape)
    return {_tensor_name(leaf, box): (leaf, box) for leaf, box in mine}


def _tensor_name(leaf: Leaf, box: Box) -> str:
    is_whole = box.shape == leaf.shape and leaf.name != "__metadata__"
    return leaf.name if is_whole else f"{leaf.name}%at{list(box.offset)}"


def write_file(
    location: Location, tensors: Tensors, preamble: dict[str, Any], staged: Staged | None
) -> Written:
    header, pieces = _lay_out(tensors, preamble)
    _write(location, [header, *pieces], staged)
    return Written(
        DataFile(location.name, pieces[-1].stop, header.stop, header.joined_checksums()),
        {
            (piece.name, piece.box): Stored(piece.start, piece.stop, piece.joined_checksums())
            for piece in pieces
            if piece.name is not None and piece.box.size
        },
    )


def has_layout_of(written: Written, tensors: Tensors, preamble: dict[str, Any]) -> bool:
    """Say whether these tensors would get that file's header, and their places in it."""
    header, pieces = _lay_out(tensors, preamble)
    text, file = header.array.value, written.file
    checksums = "".join(xxh3_64_hexdigest(text[i:j]) for i, j in blocks(0, header.stop))
    places = {(piece.name, piece.box): piece.start for piece in pieces if piece.box.size}
    return (checksums, pieces[-1].stop) == (file.header_checksums, file.size) and places == {
        key: stored.start for key, stored in written.pieces.items()
    }


def _lay_out(tensors: Tensors, preamble: dict[str, Any]) -> tuple[_Piece, list[_Piece]]:
    # With the widest dtypes first, every element is aligned and none straddles two windows.
    tensors = dict(sorted(tensors.items(), key=lambda entry: -entry[1][0].dtype.itemsize))
    entries, size = {}, 0
    for name, (leaf, box) in tensors.items():
        start, size = size, size + box.size * leaf.dtype.itemsize
        entries[name] = describe(leaf.dtype, box.shape, start, size)
    text = encode_header(preamble | entries)
    header, base = _Header((len(text),), np.dtype(np.uint8), text), len(text)
    spans = (entry.data_offsets for entry in entries.values())
    pieces = [
        _Piece(leaf.name, leaf.array, box, base + start, base + stop, {})  # type: ignore[arg-type]
        for (leaf, box), (start, stop) in zip(tensors.values(), spans, strict=True)
    ]
    return _Piece(None, header, header.boxes[0], 0, base, {}), pieces


def _write(location: Location, pieces: list[_Piece], staged: Staged | None) -> None:
    size = pieces[-1].stop
    windows: list[_Window] = [[] for _ in range(0, size, WINDOW)]
    for piece in pieces:
        for start, stop in blocks(piece.start, piece.stop):
            windows[start // WINDOW].append(_Block(piece, start, stop))

    sink = remote_sink(location, size) if location.fs else DiskSink(location, size)
    with closing(sink):
        if on_devices := [piece.array for piece in pieces if piece.array.pin_block]:
            memory = window_buffer(min(len(windows), _WINDOWS_FOR_A_THREAD * sink.threads))
            with pinned(memory[:size], on_devices):
                _write_from_devices(sink, windows, memory)
        else:
            _write_from_host(sink, windows, staged)
        sink.finish()


def _write_from_host(sink: _Sink, windows: list[_Window], staged: Staged | None) -> None:
    buffers = Buffers()

    def write(window: _Window) -> None:
        if staged and (data := _as_staged(window, staged)):
            _send(sink, window, data)
            return
        with buffers.borrowed() as buffer:
            for block, place in _places(window, buffer):
                _pack(block.piece, block.start, place)
            _send(sink, window, buffer)

    run_in_threads(write, windows, sink.threads)


def _write_from_devices(sink: _Sink, windows: list[_Window], memory: memoryview) -> None:
    """Have the devices fill as many windows as the memory holds, write those, and so on."""
    buffers = [memory[start : start + WINDOW] for start in range(0, len(memory), WINDOW)]

    def write(task: tuple[_Window, memoryview, list[Copy]]) -> None:
        window, buffer, on_host = task
        for array, box, out in on_host:
            out[...] = array.get(box)
        _send(sink, window, buffer)

    for first in range(0, len(windows), len(buffers)):
        batch = list(zip(windows[first : first + len(buffers)], buffers, strict=False))
        left = copy_from_devices([_copies_to_fill(window, buffer) for window, buffer in batch])
        tasks = [(*pair, on_host) for pair, on_host in zip(batch, left, strict=True)]
        run_in_threads(write, tasks, sink.threads)


def _send(sink: _Sink, window: _Window, buffer: memoryview) -> None:
    for block, place in _places(window, buffer):
        block.piece.checksums[block.start] = xxh3_64_hexdigest(place)
    sink.write(window[0].start, buffer[: window[-1].stop - window[0].start])


def _places(window: _Window, buffer: memoryview) -> list[tuple[_Block, memoryview]]:
    base = window[0].start
    return [(block, buffer[block.start - base : block.stop - base]) for block in window]


def _as_staged(window: _Window, staged: Staged) -> memoryview | None:
    """Give a window's bytes with no copy, if they lie in memory as they are to lie in the file."""
    shifts = set()
    for piece in (block.piece for block in window):
        if piece.name is None or (start := staged.starts.get((piece.name, piece.box))) is None:
            return None
        shifts.add(start - piece.start)
    shift = shifts.pop()
    if shifts or shift % ALIGNMENT:
        return None
    return staged.memory[window[0].start + shift : window[-1].stop + shift]


def _pack(piece: _Piece, start: int, block: memoryview) -> None:
    if len(block) == piece.stop - piece.start <= _SMALL_PIECE:
        _pack_small(piece.array, piece.box, block)
        return
    for array, box, out in _copies(piece, start, block):
        out[...] = array.get(box)


def _pack_small(array: Array, box: Box, block: memoryview) -> None:
    values = np.asarray(array.get(box), array.dtype)
    if values.shape == box.shape:
        # NumPy would hand the interpreter's lock over, which takes longer than so small a copy.
        block[:] = values.tobytes()
    else:
        np.ndarray(box.shape, array.dtype, block)[...] = values


def _copies_to_fill(window: _Window, buffer: memoryview) -> list[Copy]:
    places = _places(window, buffer)
    return [copy for block, place in places for copy in _copies(block.piece, block.start, place)]


def _copies(piece: _Piece, start: int, block: memoryview) -> list[Copy]:
    """Give the parts of a piece that make up its block from `start` on."""
    array, box, dtype = piece.array, piece.box, piece.array.dtype
    if len(block) == piece.stop - piece.start:
        return [(array, box, np.ndarray(box.shape, dtype, block))]
    first, offset, copies = (start - piece.start) // dtype.itemsize, 0, []
    for part in box.span(first, first + len(block) // dtype.itemsize):
        copies.append((array, part, np.ndarray(part.shape, dtype, block, offset)))
        offset += part.size * dtype.itemsize
    return copies
