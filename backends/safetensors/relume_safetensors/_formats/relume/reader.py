"""Reads boxes out of the data files, and verifies every block that it reads."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from relume import CorruptError, NotFoundError
from relume.plugin import Box, Leaf, Location, Reader, Request, decode_manifest, run_in_threads
from relume_safetensors._formats.relume.buffers import Buffers
from relume_safetensors._formats.relume.files.saved import SavedFiles
from relume_safetensors._formats.relume.kept import Kept, Reserve, Span
from relume_safetensors._formats.relume.layout import (
    CHECKSUM_DIGITS,
    WINDOW,
    Places,
    Storage,
    Stored,
    Written,
    blocks,
)
from relume_safetensors._formats.relume.names import MANIFEST, SEAL_BYTES, claim_name
from relume_safetensors._formats.relume.pieces import Piece, PieceIndex
from relume_safetensors._formats.relume.sources import Sources

Report = Callable[[Exception], None]
_PLACED_FROM = 64 << 10
_CROWDED = 256


class _Block(Struct):
    """A range of a file that has a checksum. A header's has no piece and no request.

    A request with no buffer only verifies.
    """

    file: int
    start: int
    stop: int
    checksum: str
    piece: Piece | None
    request: tuple[Leaf, Box, NDArray[Any] | None] | None


_Run = list[_Block]
"""Neighbouring blocks of one window, which are read in one call, however many requests share it."""


class RelumeReader(Reader):
    """One open checkpoint. It keeps its buffers, and which files it has probed, until it closes."""

    concurrent = True

    def __init__(self, folder: Location, text: bytes) -> None:
        self._folder, self._manifest = folder, folder / MANIFEST
        record, storage = decode_manifest(text, self._manifest, Storage)
        super().__init__(record)
        self._seal = text[:SEAL_BYTES]
        self._files = storage.files
        self._claim = storage.attached
        self.files = self._attached = SavedFiles(folder, self._claim, self._require_current)
        self._index = PieceIndex(record, storage, self._manifest)
        self._buffers = Buffers()
        self._probed: set[int] = set()
        self._kept = Kept()

    def own_files(self) -> list[str]:
        # The claim goes first, so that an unfinished copy can be cleared like any debris.
        attached = [claim_name(self._claim.token), *self._claim.names] if self._claim else []
        return [*(file.name for file in self._files), *attached, MANIFEST]

    def files_with(self, wanted: Sequence[tuple[Leaf, Box]]) -> list[Written]:
        """Give the files that hold just such boxes of leaves of these names, with those pieces."""
        found: dict[int, Written] = {}
        stored = {leaf.name: leaf for leaf in self.record.stored}
        for leaf, box in wanted:
            own = stored.get(leaf.name)
            if own is None or (own.shape, own.dtype) != (leaf.shape, leaf.dtype):
                continue
            for piece in self._index.overlapping(own, box):
                if piece.box == box:
                    written = found.setdefault(piece.file, Written(self._files[piece.file], {}))
                    written.pieces[own.name, box] = Stored(piece.start, piece.stop, piece.checksums)
        return list(found.values())

    def verify_files(self) -> list[str]:
        return self._attached.damage()

    def probe(self, wanted: Sequence[tuple[Leaf, Box]]) -> None:
        needed = {
            piece.file: leaf for leaf, box in wanted for piece in self._index.overlapping(leaf, box)
        }
        files = [file for file in needed if file not in self._probed]
        for file in files:
            self._check_size(file, needed[file])
        self._run(_runs(block for file in files for block in self._header_blocks(file)), self._fill)
        self._probed.update(files)

    def read(self, requests: Sequence[Request]) -> None:
        self._run(_runs(chain.from_iterable(map(self._blocks, requests))), self._fill)

    def verify(self, leaves: Sequence[Leaf]) -> list[str]:
        whole = [(leaf, Box.whole(leaf.shape), None) for leaf in leaves]
        return self._verify([block for request in whole for block in self._blocks(request)])

    def verify_share(self, rank: int, ranks: int, reserve: Reserve | None = None) -> list[str]:
        """Verify one rank's share of the data, so that the ranks together verify it all.

        Each file has an equal stretch of a line, which is cut into one part for each rank. So a
        rank reads few files, and on as many ranks as saved, the one that it is about to restore.
        What it reads stays in the memory that `reserve` gives, for the reads that follow.
        """
        count = len(self._files)
        files = range(rank * count // ranks, -(-(rank + 1) * count // ranks))

        def is_mine(block: _Block) -> bool:
            windows: int = -(-self._files[block.file].size // WINDOW)
            place = block.file * windows + block.start // WINDOW
            return place * ranks // (count * windows) == rank

        blocks: list[_Block] = []
        for leaf in self.record.stored:
            request = leaf, Box.whole(leaf.shape), None
            for piece in self._index.in_files(leaf, files):
                blocks += _cut(piece.file, piece.start, piece.stop, piece.checksums, piece, request)
        damage = self._verify(list(filter(is_mine, blocks)), reserve, is_all=ranks == 1)
        if reserve and self._folder.fs and not damage:
            # A restore follows only if every share is sound, and all ranks see a store alike.
            self._probed.update(range(count))
        return damage

    def _verify(
        self, todo: list[_Block], reserve: Reserve | None = None, *, is_all: bool = False
    ) -> list[str]:
        damage: list[Exception] = []
        usable = set()
        for file, block in {block.file: block for block in todo}.items():
            try:
                self._check_size(file, block.request and block.request[0])
                usable.add(file)
                todo += self._header_blocks(file)
            except CorruptError as error:
                damage.append(error)
        runs = _runs(block for block in todo if block.file in usable)
        self._kept = Kept()
        kept = Kept(list(map(_span, runs)), reserve)
        # A restore usually follows, and finds in the page cache what its own rank has not kept.
        read = partial(self._read_run, report=damage.append, again=not (kept and is_all))

        def verify_run(sources: Sources, run: _Run) -> None:
            if (room := kept.room_for(_span(run))) is None:
                with self._buffers.borrowed() as scratch:
                    read(sources, run, scratch)
            elif data := read(sources, run, room):
                kept.add(_span(run), data)

        self._run(runs, verify_run)
        if kept and not damage:
            self._kept = kept
            self._probed |= usable
        return sorted(map(str, damage))

    def close(self) -> None:
        self._kept = Kept()
        self._buffers.clear()

    def _check_size(self, file: int, leaf: Leaf | None) -> None:
        size, saved = (self._folder / self._files[file].name).size(), self._files[file].size
        if size != saved or self._files[file].header_size > saved:
            found = (
                "is missing" if size is None else f"has {size:,} bytes and should have {saved:,}"
            )
            raise self._damage(file, f"{found}; it holds {leaf and leaf.name}, among others")

    def _require_current(self) -> None:
        if self._manifest.size() is None or self._manifest.read(0, len(self._seal)) != self._seal:
            raise NotFoundError(f"{self._folder} was replaced or removed after it was opened")

    def _damage(self, file: int, what: str) -> CorruptError:
        self._require_current()
        return CorruptError(f"{self._folder / self._files[file].name} {what}; use another copy")

    def _header_blocks(self, file: int) -> list[_Block]:
        described = self._files[file]
        return _cut(file, 0, described.header_size, described.header_checksums, None, None)

    def _blocks(self, request: tuple[Leaf, Box, Any]) -> list[_Block]:
        leaf, box, _ = request
        found = []
        for piece in self._index.overlapping(leaf, box):
            cut = _cut(piece.file, piece.start, piece.stop, piece.checksums, piece, request)
            if len(cut) > 1 and piece.box != box:
                cut = [block for block in cut if any(box.intersect(part) for part in _parts(block))]
            found += cut
        return found

    def _run(self, runs: list[_Run], read_run: Callable[[Sources, _Run], None]) -> None:
        # Small blocks keep the interpreter busy, and more threads would only fight over it.
        crowded = sum(map(len, runs)) > _CROWDED * len(runs) and not self._folder.fs
        unread = [run[0].file for run in runs if not self._kept.find(_span(run))]
        with closing(Sources(self._folder, self._files, unread)) as sources:
            run_in_threads(partial(read_run, sources), runs, 2 if crowded else sources.threads)

    def _fill(self, sources: Sources, run: _Run) -> None:
        if kept := self._kept.find(_span(run)):
            base = run[0].start
            for block in run:
                _deliver(block, kept[block.start - base : block.stop - base])
            return
        with self._buffers.borrowed() as scratch:
            self._read_run(sources, run, scratch, _raise, again=False)

    def _read_run(
        self, sources: Sources, run: _Run, scratch: memoryview, report: Report, *, again: bool
    ) -> memoryview | None:
        """Read, verify and deliver the blocks. Give their bytes, if all are sound."""
        (file, base, stop), places, is_sound = _span(run), _places(run), True
        with sources.using(file) as source:
            try:
                data, placed = source.read(base, stop, scratch, places, again=again)
            except (FileNotFoundError, EOFError):
                report(self._damage(file, "has been removed or cut short"))
                return None
        is_short = len(data) < stop - base
        for block in run:
            place = places.get(block.start) if placed and places else None
            values = place or data[block.start - base : block.stop - base]
            is_cut = is_short and len(values) < block.stop - block.start
            if is_cut or xxh3_64_hexdigest(values) != block.checksum:
                part = f"the data of {block.request[0].name}" if block.request else "its header"
                report(self._damage(file, f"is damaged: {part} does not match its checksum"))
                is_sound = False
            elif place is None:
                _deliver(block, values)
        return data if is_sound else None


def _runs(blocks: Iterable[_Block]) -> list[_Run]:
    runs: list[_Run] = []
    window, stop = None, 0
    for block in sorted(blocks, key=attrgetter("file", "start")):
        if (block.file, block.start // WINDOW) != window or block.start > stop:
            window, stop = (block.file, block.start // WINDOW), 0
            runs.append([])
        runs[-1].append(block)
        if block.stop > stop:
            stop = block.stop
    return runs


def _span(run: _Run) -> Span:
    """Blocks never overlap in part, so the one that starts last also stops last."""
    return run[0].file, run[0].start, run[-1].stop


def _raise(error: Exception) -> None:
    raise error


def _cut(
    file: int, start: int, stop: int, checksums: str, piece: Piece | None, request: Any
) -> list[_Block]:
    if len(checksums) == CHECKSUM_DIGITS and stop - start + start % WINDOW <= WINDOW:
        return [_Block(file, start, stop, checksums, piece, request)]
    return [
        _Block(
            file, *span, checksums[i * CHECKSUM_DIGITS : (i + 1) * CHECKSUM_DIGITS], piece, request
        )
        for i, span in enumerate(blocks(start, stop))
    ]


def _parts(block: _Block) -> list[Box]:
    """Give the boxes that a block holds, in order."""
    assert block.piece and block.request
    width, origin = block.request[0].dtype.itemsize, block.piece.start
    return list(
        block.piece.box.span((block.start - origin) // width, (block.stop - origin) // width)
    )


def _places(run: list[_Block]) -> Places:
    large = [block for block in run if block.stop - block.start >= _PLACED_FROM]
    if not large or len({block.start for block in run}) < len(run):
        return {}
    return {block.start: place for block in large if (place := _destination(block))}


def _destination(block: _Block) -> memoryview | None:
    """Give the target's own memory for a block, if the block fills one unbroken stretch of it."""
    if not block.piece or not block.request:
        return None
    (_, box, out), held = block.request, block.piece.box
    if out is None or not out.size or not out.flags.c_contiguous or not box.shape:
        return None
    if (held.offset[1:], held.shape[1:]) != (box.offset[1:], box.shape[1:]):
        return None
    row_bytes = out.nbytes // len(out)
    first = block.start - block.piece.start + (held.offset[0] - box.offset[0]) * row_bytes
    last = first + block.stop - block.start
    if first < 0 or last > out.nbytes:
        return None
    return out.reshape(-1).view(np.uint8).data[first:last]


def _deliver(block: _Block, data: memoryview) -> None:
    if not block.piece or not block.request:
        return
    leaf, box, out = block.request
    if out is None:
        return
    if block.piece.box == box and len(data) == out.nbytes:
        if len(data) < _PLACED_FROM and out.dtype.isbuiltin == 1 and out.flags.c_contiguous:
            # NumPy would hand the interpreter's lock over, which takes longer than so small a copy.
            out.data.cast("B")[:] = data
        else:
            out[...] = np.ndarray(box.shape, leaf.dtype, data)
        return
    offset = 0
    for part in _parts(block):
        if shared := part.intersect(box):
            values = np.ndarray(part.shape, leaf.dtype, data, offset)
            out[shared.slices(box)] = values[shared.slices(part)]
        offset += part.size * leaf.dtype.itemsize
