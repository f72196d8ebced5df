"""A run's folder: what each step holds, and how one is removed."""

import itertools
import os
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, get_args

import msgspec

from relume import _api as relume
from relume._data.warn import warn
from relume._formats.detect import DEFAULT_FORMAT, recognise
from relume._formats.steps import (
    LISTINGS_TRIED,
    NOTES_KEY,
    Entry,
    Listing,
    Prefix,
    life_cycle,
    own_name,
)
from relume._plugins import registry
from relume._storage.location import is_link
from relume.plugin import Location, Record

FORMAT = DEFAULT_FORMAT
Status = Literal["complete", "incomplete", "damaged", "unknown", "abandoned"]

T = TypeVar("T")


class Notes(msgspec.Struct, omit_defaults=True):
    """What a run keeps in a checkpoint's metadata, so that it needs no index."""

    metrics: dict[str, int | float] = {}
    best_by: tuple[str, Literal["min", "max"]] | None = None
    skipped: list[int] = []
    """The steps that were known to be damaged."""
    diverged: list[str] = []
    """The metrics that this save lacks, and that were not finite when they were last given."""
    orphans: list[int] = []
    """The steps that had data and no manifest before the run had any other. They are not pruned."""
    job: tuple[int, str] | None = None
    """When the job began, and its process. A job that began in an empty folder notes nothing."""
    prefix: Prefix = "step"
    """How the run names its steps, for a reader that was not told."""


@dataclass(frozen=True)
class Step:
    """One step's folder, as far as its manifest tells. Its data has not been verified."""

    step: int
    path: str
    status: Status
    problem: str = ""
    nbytes: int = 0
    best: bool = False
    _notes: Notes = field(default_factory=Notes, repr=False)
    format: str = FORMAT

    @property
    def metrics(self) -> dict[str, int | float]:
        return self._notes.metrics


def confirmed(read: Callable[[], T]) -> T:
    """Read, and believe in damage only if a second read shows it too. One reply may be bad."""
    with suppress(relume.CorruptError):
        return read()
    return read()


def verify_files(checkpoint: relume.Checkpoint) -> None:
    """Raise if a file has no sound copy. After a kill, one may not be under its name yet."""
    for name in checkpoint.files:
        checkpoint.files[name]


class Folder:
    """The steps under one path. It remembers only what their names mean, and knows no files."""

    def __init__(self, path: str | os.PathLike[str], prefix: Prefix | None = None) -> None:
        if prefix is not None and prefix not in get_args(Prefix):
            raise ValueError(f"prefix must be None, 'step' or 'checkpoint', not {prefix!r}")
        self.location, self._prefix = Location(path), prefix
        # A URL may name a host or a user, which the location's own text leaves out.
        self._url = os.fspath(path).removesuffix("/") if self.location.fs else None
        self._examined: dict[str, Entry | None] = {}
        """What the names that are not relume's turned out to be, when they were last examined."""

    def __str__(self) -> str:
        return str(self.location)

    def own_name(self, step: int) -> str:
        return own_name(self._prefix or "step", step)

    def at(self, step: int) -> Location:
        """Give the place where relume saves a step."""
        return self.location / self.own_name(step)

    def path(self, name: str) -> str:
        return f"{self._url}/{name}" if self._url else (self.location / name).path

    def name_of(self, step: int) -> str:
        """Name a step's checkpoint, which may be another tool's."""
        # A place that is out of reach still has paths.
        with suppress(OSError, relume.Error):
            if not self.is_committed(step) and (entry := self.list().find(step)):
                return entry.name
        return self.own_name(step)

    def list(self, examined: dict[str, Entry | None] | None = None) -> Listing:
        listing = Listing(Location(self.location), self._prefix, examined)
        if listing.prefix != "step":
            self._prefix = listing.prefix
        return listing

    def list_for_save(self) -> Listing:
        """In a store, other tools' steps would cost each save some requests apiece."""
        return self.list(self._examined if self.location.fs else None)

    def remember(self, listing: Listing) -> None:
        """Spare the coming saves what this listing has found out about other tools' steps."""
        self._examined = listing.examined

    def survey(self, look: Callable[[Listing], T], is_settled: Callable[[T], object]) -> T:
        """Look at a listing, and at a new one for as long as a job's pruning may have misled it."""
        listing = self.list()
        for _ in range(LISTINGS_TRIED):
            if is_settled(found := look(listing)):
                break
            earlier, listing = listing, self.list()
            if listing.names == earlier.names:
                break
        return found

    def is_committed(self, step: int) -> bool:
        return life_cycle().is_committed(self.at(step))

    def is_empty_prefix(self, step: int) -> bool:
        """Some stores go on listing a folder after its last object is gone."""
        return bool(self.location.fs) and not _holds_files(self.at(step))

    def is_gone(self, entry: Entry) -> bool:
        """Say whether a checkpoint that was listed has been pruned since."""
        if entry.is_own:
            return not self.is_committed(entry.step)
        return not (self.location / entry.name).exists()

    def examine(self, step: int) -> Step:
        """Describe what relume has saved as a step."""
        return self.describe(Entry(step, self.own_name(step), FORMAT))

    def describe(self, entry: Entry) -> Step:
        step, path, place = entry.step, self.path(entry.name), self.location / entry.name
        try:
            record = confirmed(lambda: _record(entry.format, Location(place)))
        except (relume.Error, FileNotFoundError) as error:
            # A writer may commit or prune the step at this very moment.
            is_absent = isinstance(error, relume.NotFoundError | FileNotFoundError)
            if is_absent or (entry.is_own and not self.is_committed(step)):
                return Step(step, path, "incomplete", "its save has not finished")
            is_damaged = isinstance(error, relume.CorruptError) and _is_in(entry.format, place)
            status: Status = "damaged" if is_damaged else "unknown"
            return Step(step, path, status, str(error), format=entry.format)
        nbytes = sum(leaf.nbytes for leaf in record.stored)
        notes = notes_in(record.metadata)
        return Step(step, path, "complete", nbytes=nbytes, _notes=notes, format=entry.format)

    def is_sound(self, step: int) -> bool:
        def verify() -> None:
            with relume.open(self.at(step)) as checkpoint:
                checkpoint.verify(checkpoint.record.stored)
                verify_files(checkpoint)

        try:
            confirmed(verify)
        except (relume.CorruptError, relume.NotFoundError):
            return False
        return True

    def is_debris(self, name: str) -> bool:
        """Say whether a format can prove that this is only a save that never finished."""
        place = self.location / name
        return any(spec.is_debris(place) for spec in registry.formats() if spec.is_debris)

    def holds_other_format(self, step: int) -> bool:
        spec = recognise(self.at(step))
        return spec is not None and spec.name != FORMAT

    def is_linked(self, step: int) -> bool:
        return is_link(self.at(step))

    def remove(self, step: int) -> bool:
        """Remove a checkpoint, unless it is a link to one or may be another program's."""
        return not self.is_linked(step) and life_cycle().remove(self.at(step))

    def clear_debris(self, step: int) -> None:
        if not self.is_linked(step):
            life_cycle().clear_debris(self.at(step))

    def set_aside(self, step: int) -> None:
        """Free a step's place, and keep what was there under another name."""
        place, taken = self.at(step), self.location.listing()
        names = (f"{place.name}.aside-{count}" for count in itertools.count(1))
        aside = self.location / next(name for name in names if name not in taken)
        warn(f"{place} is not this run's to replace, so it moves to {aside.name}", UserWarning)
        if not place.fs:
            os.rename(place.path, aside.path)
            self.location.sync()
            return
        with place.store() as fs:
            files = fs.find(place.path)
            for file in files:
                fs.cp_file(file, aside.path + file.removeprefix(place.path))
            for file in files:
                fs.rm_file(file)


def _record(format: str, place: Location) -> Record:
    """Open a checkpoint without detection, which costs a store several requests."""
    implementation = registry.implementation(registry.format_named(format))
    with closing(implementation.open(place, trust=False)) as reader:
        record: Record = reader.record
    return record


def _holds_files(folder: Location) -> bool:
    places = (folder / name for name in folder.listing())
    return any(place.size() is not None or _holds_files(place) for place in places)


def _is_in(format: str, place: Location) -> bool:
    return registry.format_named(format).recognise(place) > 0


def notes_in(metadata: Any) -> Notes:
    with suppress(msgspec.ValidationError, KeyError, TypeError):
        return msgspec.convert(metadata[NOTES_KEY], Notes)
    return Notes()
