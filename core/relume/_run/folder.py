"""A run's folder: what its steps are called, what each holds, and how one is removed."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

import relume
from relume.plugin import Location

NOTES_KEY = "relume.run"
Status = Literal["complete", "incomplete", "damaged", "unknown"]

_STEP = re.compile(r"step-(0|[1-9][0-9]*)")
_MANIFEST = "manifest.json"
_SEALED = re.compile(rb'{"version": \d+, "checksum": "[0-9a-f]{16}", ')
_SAVE_FILE = re.compile(r"relume-[0-9a-f]{16}(-\d+\.safetensors|\.pending)")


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
        return (self.at(step) / _MANIFEST).size() is not None

    def refuse_other_uses(self) -> None:
        """A path that names one checkpoint must not pass for an empty run."""
        if self.location.size() is not None:
            raise relume.ContractError(f"{self} is a file, and a run is a folder; name another")
        if _SEALED.match((self.location / _MANIFEST).head):
            raise relume.ContractError(
                f"{self} is one checkpoint, and a run is a folder of them; name the folder above "
                "it, or use relume.restore"
            )

    def examine(self, step: int) -> Step:
        path = self.path(step)
        try:
            with relume.open(self.at(step)) as checkpoint:
                nbytes = sum(leaf.nbytes for leaf in checkpoint.record.stored)
                status: Status = "complete" if checkpoint.format == "relume" else "unknown"
                return Step(step, path, status, nbytes=nbytes, _notes=_notes(checkpoint.metadata))
        except (relume.Error, FileNotFoundError) as error:
            # A writer may commit or prune the step at this very moment.
            is_absent = isinstance(error, relume.NotFoundError | FileNotFoundError)
            if not self.is_committed(step) or (is_absent and self.has_data(step)):
                return Step(step, path, "incomplete", "its save has not finished")
            status = "damaged" if isinstance(error, relume.CorruptError) else "unknown"
            return Step(step, path, status, str(error))

    def remove(self, step: int) -> None:
        """Remove a checkpoint. Files that are not relume's stay, and so does their folder."""
        if not self._is_link(step):
            (self.at(step) / _MANIFEST).remove()
            if not self.location.fs:
                # After a loss of power, no manifest may be back without its data.
                self.at(step).sync()
            self.clear_debris(step)

    def clear_debris(self, step: int) -> None:
        place = self.at(step)
        if self._is_link(step):
            return
        names = [name for name in place.listing() if _SAVE_FILE.fullmatch(name)]
        # A save cannot commit once its pending file is gone, and may have done so until then.
        for name in names:
            if name.endswith(".pending"):
                (place / name).remove()
        if self.is_committed(step):
            return
        for name in names:
            (place / name).remove()
        if not place.is_s3 and not place.listing():
            with suppress(OSError), place.store() as fs:
                (fs or os).rmdir(place.path)

    def has_data(self, step: int) -> bool:
        return any(map(_SAVE_FILE.fullmatch, self.at(step).listing()))

    def _is_link(self, step: int) -> bool:
        """A link leads to a checkpoint that belongs elsewhere."""
        return not self.location.fs and os.path.islink(self.at(step).path)


def _notes(metadata: Any) -> Notes:
    with suppress(msgspec.ValidationError, KeyError, TypeError):
        return msgspec.convert(metadata[NOTES_KEY], Notes)
    return Notes()
