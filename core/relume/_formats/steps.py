"""The numbered checkpoints in a run's folder: relume's own, and those of other tools' managers."""

import re
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from relume._data.errors import Error, NotFoundError
from relume._data.errors import listing as enumeration
from relume._data.warn import warn
from relume._formats.detect import DEFAULT_FORMAT, recognise
from relume._formats.format import LifeCycle
from relume._formats.rewinds import REWIND_RECORD, read_abandoned
from relume._plugins import registry
from relume._storage.location import Location

LISTINGS_TRIED = 20
"""How often a reader lists a run again, because a job has pruned what it was about to look at."""

NOTES_KEY = "relume.run"
"""Where a run keeps its notes in a step's metadata."""
Prefix = Literal["step", "checkpoint"]

_OWN_NAME = re.compile(r"(step|checkpoint)-(0|[1-9][0-9]*)")
_DIGITS = re.compile(r"[0-9]+")


def own_name(prefix: Prefix, step: int) -> str:
    return f"{prefix}-{step}"


def life_cycle() -> LifeCycle:
    format: LifeCycle = registry.implementation(registry.format_named(DEFAULT_FORMAT))
    return format


@dataclass(frozen=True)
class Entry:
    """A finished checkpoint in a run's folder."""

    step: int
    name: str
    format: str

    @property
    def is_own(self) -> bool:
        return self.format == DEFAULT_FORMAT


class Listing:
    """One listing of a run's folder. It looks inside a step only when it is asked about that step.

    So the cost of a question does not grow with the length of the run.
    """

    def __init__(
        self,
        folder: Location,
        prefix: Prefix | None = None,
        examined: dict[str, Entry | None] | None = None,
    ) -> None:
        self.folder, self.names = folder, folder.names
        self.prefix: Prefix = prefix or self._noted_prefix()
        self._own = self._numbered(self.prefix)
        self.examined = {} if examined is None else examined
        """The step, if any, that each name has turned out to be for another tool. It only grows."""

    def own_name(self, step: int) -> str:
        return own_name(self.prefix, step)

    def _numbered(self, prefix: Prefix) -> set[int]:
        matches = filter(None, map(_OWN_NAME.fullmatch, self.names))
        return {int(found[2]) for found in matches if found[1] == prefix}

    def _noted_prefix(self) -> Prefix:
        """Anyone may save a `checkpoint-5`. It is a step only where a run has noted that prefix."""
        numbers = () if self._numbered("step") else self._numbered("checkpoint")
        for step in sorted(numbers, reverse=True):
            place = self.folder / own_name("checkpoint", step)
            format = registry.implementation(registry.format_named(DEFAULT_FORMAT))
            with (
                suppress(Error, FileNotFoundError, PermissionError, KeyError, TypeError),
                closing(format.open(place, trust=False)) as reader,
            ):
                if reader.record.metadata[NOTES_KEY]["prefix"] == "checkpoint":
                    return "checkpoint"
        return "step"

    @cached_property
    def abandoned(self) -> dict[str, int]:
        """The name of each abandoned checkpoint, and the step that the run went back to."""
        return read_abandoned(self.folder) if REWIND_RECORD in self.names else {}

    @property
    def own_numbers(self) -> list[int]:
        """The number of each folder that is named as relume names a step, whatever is in it."""
        return sorted(self._own)

    @property
    def own_line(self) -> list[int]:
        """Those of `own_numbers` that are not abandoned."""
        return [step for step in self.own_numbers if self.own_name(step) not in self.abandoned]

    @property
    def numbers(self) -> list[int]:
        return sorted(self._own | self.foreign.keys())

    def entries(self, step: int) -> Iterator[Entry]:
        """Give a step's checkpoints, abandoned or not. Beside another tool's, ours comes first."""
        if step in self._own:
            name = self.own_name(step)
            if life_cycle().is_committed(self.folder / name):
                yield Entry(step, name, DEFAULT_FORMAT)
            elif entry := self._foreign_entry(name) or self._predecessor(step):
                yield entry
        if step in self.foreign:
            yield self.foreign[step]

    def live(self, step: int) -> Entry | None:
        """Give a step's checkpoint, unless it has none or a rewind has abandoned it."""
        if step not in self.foreign and self.own_name(step) in self.abandoned:
            return None
        return next((each for each in self.entries(step) if each.name not in self.abandoned), None)

    def find(self, step: int) -> Entry | None:
        """Give a step's checkpoint, even if it is abandoned."""
        return self.live(step) or next(self.entries(step), None)

    def newest_first(self) -> Iterator[Entry]:
        return filter(None, map(self.live, reversed(self.numbers)))

    @cached_property
    def foreign(self) -> dict[int, Entry]:
        """Other tools' steps, apart from any that are named as ours are."""
        own = set(map(self.own_name, self._own))
        names = [name for name in self.names if name not in own]
        entries = list(filter(None, map(self._foreign_entry, filter(_DIGITS.search, names))))
        # With two series, such as `best-7` and `ckpt-9`, nothing says which one is the run.
        if len({_DIGITS.sub("", entry.name) for entry in entries}) > 1:
            return {}
        return {entry.step: entry for entry in entries}

    def _predecessor(self, step: int) -> Entry | None:
        """A run that names its steps as trainers do counts those that a trainer left before it."""
        name = self.own_name(step)
        spec = recognise(self.folder / name) if self.prefix == "checkpoint" else None
        return Entry(step, name, spec.name) if spec and spec.name != DEFAULT_FORMAT else None

    def _foreign_entry(self, name: str) -> Entry | None:
        if name not in self.examined:
            self.examined[name] = self._ask_formats(name)
        return self.examined[name]

    def _ask_formats(self, name: str) -> Entry | None:
        place = self.folder / name
        for spec in registry.formats():
            is_readable = not place.fs or not {"remote", "remote_read"}.isdisjoint(
                spec.capabilities
            )
            if spec.step_of and is_readable and (step := spec.step_of(place)) is not None:
                return Entry(step, name, spec.name)
        return None


def newest_step(location: Location) -> Location:
    """Give the newest step if this is a run's folder, and otherwise the location itself."""
    listing = Listing(location)
    if not listing.numbers:
        return location
    itself = recognise(location)
    # A checkpoint may have numbered parts. Only loose files give way to the steps beside them.
    if itself and itself.name == DEFAULT_FORMAT:
        return location
    for _ in range(LISTINGS_TRIED):
        if entry := next(listing.newest_first(), None):
            # A format may know its own manager's folder, which is no loose file.
            if itself and all(each.format != itself.name for each in listing.foreign.values()):
                warn(
                    f"{location} is a run, so its newest step is read, {entry.name!a}, and not the "
                    f"{itself.name!r} file that lies beside the steps; name that file to read it",
                    UserWarning,
                )
            return location / entry.name
        earlier, listing = listing, Listing(Location(location))
        if listing.names == earlier.names:
            break
    if listing.abandoned and not itself:
        raise NotFoundError(
            f"a rewind has abandoned every step of {location}; name one, or rewind to it: "
            f"{enumeration(listing.abandoned)}"
        )
    return location
