"""One rank's part of a step: the files that it takes from an earlier one, and those it writes."""

import logging
import os
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from relume.plugin import Location
from relume_safetensors._formats.relume.layout import Key, Written
from relume_safetensors._formats.relume.reuse.content import Comparison, changed, reads_back
from relume_safetensors._formats.relume.reuse.grouping import (
    SMALLEST_FILE,
    lasting_groups,
    may_be_frozen,
)
from relume_safetensors._formats.relume.share import Share
from relume_safetensors._formats.relume.writer import Staged, Tensors, has_layout_of

_TRUSTED_SAVES = 18
"""A file is taken by every second save, so this has it read back at least once in 20."""
_MOST_TAKEN = 8
"""Files that a set of tensors takes. Smaller ones are written again, as one."""

_log = logging.getLogger("relume")


@dataclass
class Held:
    """A file of an earlier step. One that is known only from a manifest has no trust."""

    place: Location
    written: Written
    versions: Mapping[Key, object] = field(default_factory=dict)
    trusted_until: int = 0
    """The number of the save that must read it back."""
    modified: int | None = None
    """Its time of change on a disk, when it was last known to be sound."""


Earlier = Callable[[Tensors], list[Held]]
"""Gives the files of one step that may hold these tensors."""


class ReusingShare(Share):
    """Takes from the `source` each file whose pieces are all unchanged, and writes the rest.

    The `previous` step shows what has stopped changing. If it is to be kept `apart`, this step
    takes no file that it holds too. `restless` gains each piece that has changed since.
    """

    def __init__(
        self,
        staged: Staged | None,
        *,
        number: int,
        source: Earlier,
        previous: Earlier,
        apart: bool,
        restless: set[Key],
    ) -> None:
        super().__init__(staged)
        self._versions = dict(staged.versions) if staged else {}
        self._number, self._source, self._previous = number, source, previous
        self._apart, self._restless = apart, restless
        self.held: list[Held] = []
        """This step's files so far."""

    def store(
        self,
        tensors: Tensors,
        preamble: dict[str, Any],
        places: Iterator[Location],
        *,
        may_split: bool,
    ) -> list[Written]:
        first, groups = len(self.held), [tensors]
        if sum(_sizes(tensors).values()) >= SMALLEST_FILE:
            previous = self._previous(tensors)
            rest = self._take_files(tensors, preamble, places, previous, may_split=may_split)
            groups = self._grouped(rest, previous) if may_split else [rest]
        for group in filter(None, groups):
            place = next(places)
            (written,) = super().store(group, preamble, iter([place]), may_split=False)
            self._hold(place, written, self._number + _TRUSTED_SAVES)
        return [held.written for held in self.held[first:]]

    def _take_files(
        self,
        tensors: Tensors,
        preamble: dict[str, Any],
        places: Iterator[Location],
        previous: list[Held],
        *,
        may_split: bool,
    ) -> Tensors:
        """Give the tensors that are in none of the files that could be taken."""
        rest, taken = tensors, 0
        for held in sorted(self._source(tensors), key=lambda held: -held.written.file.size):
            file, pieces = held.written.file, held.written.pieces
            if taken == _MOST_TAKEN or file.size - file.header_size < SMALLEST_FILE:
                break
            inside, outside = _partition(rest, pieces) if may_split else (rest, {})
            if (
                inside
                and not changed(self._comparisons(inside, held), first_only=True)
                and has_layout_of(held.written, inside, preamble)
                and not (self._apart and any(_is_same_file(held, other) for other in previous))
                and self._take(held, next(places))
            ):
                rest, taken = outside, taken + 1
        return rest

    def _take(self, held: Held, place: Location) -> bool:
        written = Written(replace(held.written.file, name=place.name), held.written.pieces)
        size, trusted_until = written.file.size, held.trusted_until
        is_sound = place.clone(held.place, size) and place.size() == size
        if is_sound and (trusted_until <= self._number or _modified(place) != held.modified):
            is_sound = reads_back(place.parent, written)
            trusted_until = self._number + _TRUSTED_SAVES
            if not is_sound:
                _log.warning(
                    "%s does not read back as it was saved, so this step writes that data afresh; "
                    "verify the earlier steps, which may share the damage",
                    held.place,
                )
        if is_sound:
            self._hold(place, written, trusted_until)
        else:
            # What cannot be removed is in no manifest, and goes with the step.
            with suppress(OSError):
                place.remove()
        return is_sound

    def _hold(self, place: Location, written: Written, trusted_until: int) -> None:
        self.held.append(Held(place, written, self._versions, trusted_until, _modified(place)))

    def _grouped(self, tensors: Tensors, previous: list[Held]) -> list[Tensors]:
        """Sort tensors into files. The last has those that change, and any that are empty."""
        sizes = _sizes(tensors)
        known = {key for held in previous for key in held.written.pieces if key in sizes}
        differing = changed([x for held in previous for x in self._comparisons(tensors, held)])
        self._restless |= differing
        guessed = {(leaf.name, box) for leaf, box in tensors.values() if may_be_frozen(leaf)}
        unchanged = (known - differing) | (guessed & sizes.keys() - known)
        groups = []
        for keys in lasting_groups(sizes, unchanged, self._restless):
            group, tensors = _partition(tensors, keys)
            groups.append(group)
        return [*groups, tensors]

    def _comparisons(self, tensors: Tensors, held: Held) -> list[Comparison]:
        """Pair the tensors with their pieces in a file, unless they are known to be the same."""
        found = []
        for leaf, box in tensors.values():
            key = leaf.name, box
            version, stored = self._versions.get(key), held.written.pieces.get(key)
            if stored and leaf.array and (version is None or version != held.versions.get(key)):
                found.append(Comparison(key, leaf.array, stored))
        return found


def _sizes(tensors: Tensors) -> dict[Key, int]:
    filled = ((leaf, box) for leaf, box in tensors.values() if 0 not in box.shape)
    return {(leaf.name, box): box.size * leaf.dtype.itemsize for leaf, box in filled}


def _partition(tensors: Tensors, keys: Container[Key]) -> tuple[Tensors, Tensors]:
    """Give the tensors that are among these pieces, and the others."""
    inside = {name: (x, box) for name, (x, box) in tensors.items() if (x.name, box) in keys}
    return inside, {name: tensor for name, tensor in tensors.items() if name not in inside}


def _modified(place: Location) -> int | None:
    return None if place.fs else os.stat(place.path).st_mtime_ns


def _is_same_file(one: Held, other: Held) -> bool:
    """Steps that were not neighbours when they were saved may be by now."""
    with suppress(OSError):
        return not one.place.fs and os.path.samefile(one.place.path, other.place.path)
    return False
