"""The proof that the ranks' copies of an array are equal: a digest of every byte of each."""

from collections.abc import Iterable

from xxhash import xxh3_64_hexdigest

from relume._data.boxes import Box
from relume._data.digests import checksum
from relume._data.leaf import Array, Leaf
from relume._storage.threads import run_in_threads, usable_cores

_BYTES_IN_A_TASK = 16 << 20
_MAX_THREADS = 8

_Part = tuple[Leaf, Array, Box]


def digests_of_copies(leaves: Iterable[Leaf]) -> dict[Leaf, str]:
    """Give a digest for each leaf that owns data, unless its framework vouches for it."""
    digests: dict[Leaf, str] = {}
    boxes: dict[Leaf, list[Box]] = {}
    parts: list[_Part] = []
    for leaf in leaves:
        if leaf.array is None or leaf.array.distributed or leaf.tied_to is not None:
            continue
        if leaf.fingerprint is not None:
            digests[leaf] = leaf.fingerprint
            continue
        elements = _BYTES_IN_A_TASK // leaf.dtype.itemsize
        boxes[leaf] = [part for box in leaf.array.boxes for part in box.split(elements)]
        parts += [(leaf, leaf.array, box) for box in boxes[leaf]]

    checksums: dict[tuple[Leaf, Box], str] = {}

    def digest(task: list[_Part]) -> None:
        for leaf, array, box in task:
            checksums[leaf, box] = checksum([array.get(box)])

    run_in_threads(digest, _tasks(parts), min(usable_cores(), _MAX_THREADS))
    for leaf, own in boxes.items():
        digests[leaf] = _joined([checksums[leaf, box] for box in own])
    return digests


def _tasks(parts: list[_Part]) -> list[list[_Part]]:
    """Put small parts together, since a task for each would cost more than its digest."""
    tasks: list[list[_Part]] = []
    room = 0
    for leaf, array, box in parts:
        if room <= 0:
            tasks.append([])
            room = _BYTES_IN_A_TASK
        tasks[-1].append((leaf, array, box))
        room -= box.size * leaf.dtype.itemsize
    return tasks


def _joined(checksums: list[str]) -> str:
    return checksums[0] if len(checksums) == 1 else xxh3_64_hexdigest("".join(checksums).encode())
