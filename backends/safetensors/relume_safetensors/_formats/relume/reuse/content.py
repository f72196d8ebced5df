"""Whether boxes still have the bytes that were stored, and whether a file still has them."""

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import groupby
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64, xxh3_64_hexdigest

from relume.plugin import Array, Box, Location, run_in_threads
from relume_safetensors._formats.relume.buffers import Buffers
from relume_safetensors._formats.relume.layout import WINDOW, Key, Stored, Written
from relume_safetensors._formats.relume.sources import Sources

_THREADS = 6
_BYTES_IN_A_TASK = 16 << 20

_Block = tuple[int, int, str]


class Comparison(NamedTuple):
    """A live box, and the piece that an earlier save stored for it."""

    key: Key
    array: Array
    stored: Stored

    def matches(self, block: _Block) -> bool:
        start, stop, checksum = block
        box, width, digest = self.key[1], self.array.dtype.itemsize, xxh3_64()
        origin = self.stored.start
        if self.stored.stop - origin != box.size * width:
            return False
        for part in box.span((start - origin) // width, (stop - origin) // width):
            digest.update(_bytes_of(self.array, part))
        return digest.hexdigest() == checksum


def _bytes_of(array: Array, box: Box) -> memoryview:
    return np.ascontiguousarray(array.get(box)).reshape(-1).view(np.uint8).data


def changed(comparisons: list[Comparison], *, first_only: bool = False) -> set[Key]:
    """Name the boxes that differ. With `first_only` it stops as soon as it has found any."""
    found: set[Key] = set()

    def compare(task: list[tuple[Comparison, _Block]]) -> None:
        for comparison, block in task:
            if first_only and found:
                return
            if comparison.key not in found and not comparison.matches(block):
                found.add(comparison.key)

    # Training changes all of an array, so its smallest block mostly settles the question.
    by_size = [(each, sorted(each.stored.blocks(), key=_length)) for each in comparisons]
    run_in_threads(compare, _tasks((each, own[0]) for each, own in by_size), _THREADS)
    others = ((each, block) for each, own in by_size if each.key not in found for block in own[1:])
    run_in_threads(compare, _tasks(others), _THREADS)
    return found


def _length(block: _Block) -> int:
    return block[1] - block[0]


def _tasks(blocks: Iterator[tuple[Comparison, _Block]]) -> list[list[tuple[Comparison, _Block]]]:
    tasks: dict[int, list[tuple[Comparison, _Block]]] = {}
    done = 0
    for comparison, block in blocks:
        tasks.setdefault(done // _BYTES_IN_A_TASK, []).append((comparison, block))
        done += _length(block)
    return list(tasks.values())


def reads_back(folder: Location, written: Written) -> bool:
    """Read a file from its storage, and say whether every block has its checksum."""
    file, buffers = written.file, Buffers()
    parts = [Stored(0, file.header_size, file.header_checksums), *written.pieces.values()]
    blocks = sorted(block for part in parts for block in part.blocks())
    windows = [list(own) for _, own in groupby(blocks, lambda block: block[0] // WINDOW)]
    sources, damaged = Sources(folder, [file], [0] * len(windows)), []

    def verify(window: list[_Block]) -> None:
        base = window[0][0]
        with buffers.borrowed() as scratch, sources.using(0) as source:
            data, _ = source.read(base, window[-1][1], scratch, {}, again=False)
            for start, stop, checksum in window:
                if xxh3_64_hexdigest(data[start - base : stop - base]) != checksum:
                    damaged.append(start)

    with closing(sources), suppress(OSError, EOFError):
        _leave_cache(folder / file.name)
        run_in_threads(verify, windows, sources.threads)
        return not damaged
    return False


def _leave_cache(place: Location) -> None:
    """A copy in memory says nothing of the one on the disk."""
    if not place.fs and hasattr(os, "posix_fadvise"):
        with place.open() as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
