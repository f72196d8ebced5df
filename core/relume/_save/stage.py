"""The host copy that a background save writes from. Training waits for nothing else.

A rank copies only the boxes that it writes, and of those only what the block does not hold already.
"""

import weakref
from collections.abc import Collection, Iterable, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from relume._data.boxes import Box
from relume._data.copies import Copies
from relume._data.leaf import Array, Leaf
from relume._data.record import Record
from relume._save.block import Block, can_spare
from relume._save.forecast import Forecast
from relume._storage.threads import run_in_threads, usable_cores

_PAGE = 4096
_SHARED_FROM = 256 << 10
"""Below this size a copy mostly holds the interpreter's lock, so more threads only slow it."""
_CHUNK = 32 << 20
_SAMPLE = 64
_MAX_THREADS = 8

Key = tuple[str, Box]
"""The name of a leaf, and one of its boxes."""


class Staged(NamedTuple):
    """What a format may know of the host copy, so as to write it with no further copy or hash."""

    memory: memoryview
    starts: Mapping[Key, int]
    versions: Mapping[Key, object]
    """A box whose version is the same as in an earlier save has the same bytes."""


class _HostArray(Array):
    """Stands in for a live array, with the values of the boxes that this rank writes."""

    def __init__(self, leaf: Leaf, values: dict[Box, NDArray[Any]]) -> None:
        self.shape, self.dtype = leaf.shape, leaf.dtype
        self.boxes, self._values = tuple(values), values

    def get(self, box: Box) -> NDArray[Any]:
        if (whole := self._values.get(box)) is not None:
            return whole
        held = next(held for held in self._values if held.intersect(box) == box)
        return np.asarray(self._values[held][box.slices(held)])


@dataclass(slots=True)
class _Chunk:
    """The part of a slot that one thread fills, and the digest of what it holds, if known."""

    box: Box
    out: NDArray[Any]
    digest: bytes | None = None

    def fill(self, live: Array) -> None:
        """Hashing takes less time than copying, so it is tried on what looks unchanged."""
        values, digest = live.get(self.box), None
        if values.flags.c_contiguous:
            new, old = _bytes_of(values), _bytes_of(self.out)
            if new[:_SAMPLE] == old[:_SAMPLE]:
                digest = xxh3_128_digest(new)
        if digest is None or digest != self.digest:
            self.out[...] = values
            self.digest = digest

    def take_digest(self) -> None:
        self.digest = self.digest or xxh3_128_digest(_bytes_of(self.out))


class _Slot:
    """One box's place in the block, and the version of the array that it was filled from."""

    __slots__ = ("box", "chunks", "out", "version")

    def __init__(self, box: Box, out: NDArray[Any]) -> None:
        self.box, self.out = box, out
        self.version: object = None
        parts = box.split(_CHUNK // out.itemsize) if out.nbytes >= _SHARED_FROM else ()
        self.chunks = [_Chunk(part, out[part.slices(box)]) for part in parts]


_Wanted = tuple[Leaf, Array, Collection[Box]]
"""A leaf, its live array, and the boxes of it that this rank writes."""


class Staging:
    """One block of memory that save after save reuses. Use it only when no save is in flight."""

    def __init__(self) -> None:
        self._block: Block | None = None
        self._constants: dict[str, tuple[weakref.ref[Any], object]] = {}
        """By leaf: the immutable object that it was in the last save, and the version of that."""
        self._lent: dict[Key, object] = {}
        """The version of each box that the last save held, and did not copy."""
        self._forget_layout()

    def __reduce__(self) -> tuple[Any, ...]:
        return Staging, ()

    def _forget_layout(self) -> None:
        self._outline: object = None
        self._slots: dict[str, list[_Slot]] = {}
        self._newly_frozen: list[_Slot] = []
        self._starts: dict[Key, int] = {}
        self._stand_ins: dict[str, Array] = {}

    def release(self) -> None:
        self._forget_layout()
        if self._block:
            self._block.close()
            self._block = None

    def lend(self, size: int) -> memoryview | None:
        """Give the block for another use until the next save, if the machine has the memory."""
        held = len(self._block.memory) if self._block and self._block.is_ours else 0
        with suppress(MemoryError):
            return self._reserve(size).memory.data if can_spare(size - held) else None
        return None

    def make_ready(self, forecast: Forecast) -> None:
        """Do ahead what would hold up the first save. A block that is in use has its size."""
        if self._block and self._block.is_ours:
            self._block.pin_for(forecast.arrays)
        elif forecast.likely and can_spare(forecast.likely):
            with suppress(MemoryError):
                block = self._reserve(forecast.likely, room=forecast.most)
                block.pin_for(forecast.arrays)
                block.touch_meanwhile()

    def _reserve(self, size: int, *, room: int = 0) -> Block:
        """Fit the block to a size. A new one has at least this room to grow."""
        self._forget_layout()
        if not (self._block and self._block.fit(size)):
            self.release()
            self._block = Block(size, room=max(room, size + size // 8))
        return self._block

    def fill(self, record: Record, whole: Collection[Leaf], digests: Mapping[Array, str]) -> None:
        """Cut an agreed record loose from the live arrays.

        Of the leaves in `whole` it takes every box that this rank holds. `digests` are of all the
        bytes of some of its arrays.
        """
        wanted: list[_Wanted] = [
            (leaf, leaf.array, leaf.array.boxes if leaf in whole else leaf.boxes)
            for leaf in record.stored
            if leaf.array and (leaf.boxes or leaf in whole)
        ]
        hashed = {leaf.name: digests[live] for leaf, live, _ in wanted if live in digests}
        known = {**hashed, **self._versions_of_constants(wanted)}
        copied = [(leaf, live, boxes) for leaf, live, boxes in wanted if not live.lends_memory]
        self._lay_out(copied).pin_for([live for _, live, _ in copied])
        try:
            self._copy(copied, known)
        except BaseException:
            # Nothing is known any more of what the block holds.
            self._forget_layout()
            raise
        for leaf in record.leaves.values():
            leaf.array = self._stand_ins.get(leaf.name)
        self._lent = {}
        for leaf, live, boxes in wanted:
            if live.lends_memory:
                leaf.array = _HostArray(leaf, {box: _view(live, box) for box in boxes})
                self._lent |= {(leaf.name, box): known.get(leaf.name) for box in boxes}

    def staged(self) -> Staged:
        """Describe what `fill` has left. Training may go on meanwhile."""
        assert self._block
        # With their digests, the next save need not copy frozen weights again.
        frozen, self._newly_frozen = self._newly_frozen, []
        chunks = [chunk for slot in frozen if slot.version is None for chunk in slot.chunks]
        run_in_threads(_Chunk.take_digest, chunks, _threads_for(chunks))
        versions = {
            (name, slot.box): version
            for name, slots in self._slots.items()
            for slot in slots
            if (version := slot.version or _version_of(slot.chunks))
        }
        return Staged(self._block.memory.data, self._starts, versions | self._lent)

    def _versions_of_constants(self, wanted: list[_Wanted]) -> dict[str, object]:
        earlier, self._constants = self._constants, {}
        for leaf, live, _ in wanted:
            if (source := live.constant_source) is not None:
                last = earlier.get(leaf.name)
                if last is None or last[0]() is not source:
                    last = weakref.ref(source), object()
                self._constants[leaf.name] = last
        return {name: version for name, (_, version) in self._constants.items()}

    def _lay_out(self, wanted: list[_Wanted]) -> Block:
        """Place the boxes as data files have them: with no gaps, and the widest dtypes first.

        Frozen leaves follow on a page of their own, since they go to other files.
        """
        outline = [(x.name, x.dtype, x.trainable, x.shape, boxes) for x, _, boxes in wanted]
        if self._block and self._block.is_ours and outline == self._outline:
            return self._block
        starts, size = {}, 0
        for is_frozen in (False, True):
            size += -size % _PAGE
            group = [(x, boxes) for x, _, boxes in wanted if (x.trainable is False) == is_frozen]
            for leaf, boxes in sorted(group, key=lambda pair: -pair[0].dtype.itemsize):
                for box in boxes:
                    starts[leaf.name, box], size = size, size + box.size * leaf.dtype.itemsize
        block = self._reserve(size)
        for leaf, _, boxes in wanted:
            values = {
                box: np.ndarray(box.shape, leaf.dtype, block.memory, starts[leaf.name, box])
                for box in boxes
            }
            slots = [_Slot(box, out) for box, out in values.items() if out.size]
            self._slots[leaf.name], self._stand_ins[leaf.name] = slots, _HostArray(leaf, values)
            if leaf.trainable is False:
                self._newly_frozen += slots
        self._starts, self._outline = starts, outline
        return block

    def _copy(self, wanted: list[_Wanted], known: Mapping[str, object]) -> None:
        small: list[tuple[Array, _Slot]] = []
        large: list[tuple[Array, _Chunk]] = []
        with Copies() as copies:
            for leaf, live, _ in wanted:
                version = known.get(leaf.name)
                for slot in self._slots[leaf.name]:
                    if version is not None and version == slot.version:
                        continue
                    slot.version = version
                    if copies.start(live, slot.box, slot.out):
                        _forget_digests(slot.chunks)
                    elif slot.chunks:
                        large += [(live, chunk) for chunk in slot.chunks]
                    else:
                        small.append((live, slot))
            _copy_on_host(small, large)


def _copy_on_host(small: list[tuple[Array, _Slot]], large: list[tuple[Array, _Chunk]]) -> None:
    def copy(task: tuple[Array, _Chunk] | None) -> None:
        if task:
            live, chunk = task
            chunk.fill(live)
            return
        for live, slot in small:
            slot.out[...] = live.get(slot.box)

    # The small ones are one task. The largest go next, so that the threads finish together.
    large.sort(key=lambda task: -task[1].out.nbytes)
    run_in_threads(copy, [None, *large], _threads_for(large))


def _threads_for(tasks: Sized) -> int:
    return min(usable_cores(), _MAX_THREADS, len(tasks))


def _forget_digests(chunks: Iterable[_Chunk]) -> None:
    for chunk in chunks:
        chunk.digest = None


def _version_of(chunks: list[_Chunk]) -> object:
    if not chunks:
        return None
    digests = tuple(chunk.digest for chunk in chunks)
    return digests if all(digests) else None


def _view(live: Array, box: Box) -> NDArray[Any]:
    return live.get(box) if box.size else np.empty(box.shape, live.dtype)


def _bytes_of(values: NDArray[Any]) -> memoryview:
    return values.reshape(-1).view(np.uint8).data
