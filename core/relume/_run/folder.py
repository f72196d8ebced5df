"""A run's folder: what its steps are called, what each holds, and how one is removed."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from relume import _api as relume
from relume._plugins import registry
from relume._storage.location import is_link
from relume.plugin import LifeCycle, Location

FORMAT = "relume"
NOTES_KEY = "relume.run"
Status = Literal["complete", "incomplete", "damaged", "unknown"]

_STEP = re.compile(r"step-(0|[1-9][0-9]*)")


class Notes(msgspec.Struct, omit_defaults=True):
    """What a run keeps in a checkpoint's metadata, so that it needs no state of its own."""

    metrics: dict[str, int | float] = {}
    best_by: tuple[str, Literal["min", "max"]] | None = None
    skipped: list[int] = []
    """The steps that were known to be damaged."""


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

    @property
    def metrics(self) -> dict[str, int | float]:
        return self._notes.metrics


class Folder:
    """The steps under one path. It remembers nothing, and leaves their files to the format."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.location = Location(path)
        # A URL may name a host or a user, which the location's own text leaves out.
        self._url = os.fspath(path).removesuffix("/") if self.location.fs else None

    def __str__(self) -> str:
        return str(self.location)

    def at(self, step: int) -> Location:
        return self.location / f"step-{step}"

    def path(self, step: int) -> str:
        place = self.at(step)
        return f"{self._url}/{place.name}" if self._url else place.path

    def numbers(self) -> list[int]:
        """Give the step of every folder, whatever is in it."""
        found = map(_STEP.fullmatch, self.location.listing())
        return sorted(int(match[1]) for match in found if match)

    def is_committed(self, step: int) -> bool:
        return _life_cycle().is_committed(self.at(step))

    def first_committed(self, steps: Iterable[int]) -> int | None:
        return next(filter(self.is_committed, steps), None)

    def refuse_other_uses(self) -> None:
        """A path that names one checkpoint must not pass for an empty run."""
        if self.location.size() is not None:
            raise relume.ContractError(f"{self} is a file, and a run is a folder; name another")
        if self._is_one_checkpoint():
            raise relume.ContractError(
                f"{self} is one checkpoint, and a run is a folder of them; name the folder above "
                "it, or use relume.restore"
            )

    def _is_one_checkpoint(self) -> bool:
        if not _life_cycle().is_committed(self.location):
            return False
        try:
            with relume.open(self.location) as checkpoint:
                return checkpoint.format == FORMAT
        except relume.NotFoundError:
            return False
        except relume.Error:
            # An unreadable manifest with nothing beside it may be a note of the user's.
            return len(self.location.listing()) > 1

    def examine(self, step: int) -> Step:
        path = self.path(step)
        try:
            with relume.open(self.at(step)) as checkpoint:
                nbytes = sum(leaf.nbytes for leaf in checkpoint.record.stored)
                status: Status = "complete" if checkpoint.format == FORMAT else "unknown"
                return Step(step, path, status, nbytes=nbytes, _notes=_notes(checkpoint.metadata))
        except (relume.Error, FileNotFoundError) as error:
            # A writer may commit or prune the step at this very moment.
            is_absent = isinstance(error, relume.NotFoundError | FileNotFoundError)
            if not self.is_committed(step) or (is_absent and self._is_recognised(step)):
                return Step(step, path, "incomplete", "its save has not finished")
            status = "damaged" if isinstance(error, relume.CorruptError) else "unknown"
            return Step(step, path, status, str(error))

    def remove(self, step: int) -> None:
        """Remove a checkpoint, unless it is a link to one or may be another program's."""
        if not is_link(self.at(step)):
            _life_cycle().remove(self.at(step))

    def clear_debris(self, step: int) -> None:
        if not is_link(self.at(step)):
            _life_cycle().clear_debris(self.at(step))

    def _is_recognised(self, step: int) -> bool:
        return registry.format_named(FORMAT).recognise(self.at(step)) > 0


def _life_cycle() -> LifeCycle:
    format: LifeCycle = registry.implementation(registry.format_named(FORMAT))
    return format


def _notes(metadata: Any) -> Notes:
    with suppress(msgspec.ValidationError, KeyError, TypeError):
        return msgspec.convert(metadata[NOTES_KEY], Notes)
    return Notes()
