"""How much each step of a run adds to its storage."""

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress

from relume.plugin import Location
from relume_tools._state.folders import is_named_by_a_save
from relume_tools._state.runs import Step

_HEADER_LENGTH = struct.Struct("<Q")


def bytes_added(history: Sequence[Step]) -> dict[int, int]:
    """Give each step's size, less the data in the files that it shares with an earlier step."""
    added = {}
    seen: set[tuple[int, int]] = set()
    for step in history:
        linked = dict(_linked_files(step)) if step.nbytes else {}
        shared = sum(nbytes for file, nbytes in linked.items() if file in seen)
        added[step.step] = max(0, step.nbytes - shared)
        seen.update(linked)
    return added


def _linked_files(step: Step) -> Iterator[tuple[tuple[int, int], int]]:
    """Give the identity of each data file that has several names, and the size of its data."""
    folder = Location(step.path)
    # A store keeps, and bills, each copy that it makes.
    names = [] if folder.fs else folder.listing()
    for name in names:
        if is_named_by_a_save(name) and name.endswith(".safetensors"):
            # A job may prune the step meanwhile.
            with suppress(OSError, struct.error):
                status = os.stat((folder / name).path)
                if status.st_nlink > 1:
                    (header,) = _HEADER_LENGTH.unpack((folder / name).read(0, _HEADER_LENGTH.size))
                    nbytes = status.st_size - _HEADER_LENGTH.size - header
                    yield (status.st_dev, status.st_ino), max(0, nbytes)
