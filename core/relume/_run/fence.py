"""Of two jobs that save into one run, the one that began later goes on, and the other is stopped.

A job shows when it began in two ways: by a claim, which is an empty file that lasts as long as one
save does, and in the notes of the steps that it commits. Each save looks for both before it writes,
and again before it prunes. A job that only reads shows nothing, and so stops nobody.
"""

import os
import re
import secrets
import time
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from weakref import WeakSet

from relume import _api as relume
from relume._formats.steps import Listing
from relume._run.folder import Folder, Notes

_CLAIM = re.compile(r"\.relume-saving-([0-9]+)-([0-9]+)-([0-9a-f]+)")
_saving: WeakSet["Job"] = WeakSet()
"""The open runs of this process that have begun to save."""


class FencedError(relume.ExistsError):
    """A job that began later saves into this run."""


@cache
def _token_of(process_id: int) -> str:
    return secrets.token_hex(6)


def _process() -> str:
    """Name this process, in a way that no other shares on any machine, not even a fork."""
    return _token_of(os.getpid())


@dataclass(frozen=True)
class Claim:
    """The sign of a save in flight. One that outlives its save proves that step to be debris."""

    step: int
    began: int
    process: str

    @property
    def name(self) -> str:
        return f".relume-saving-{self.step}-{self.began}-{self.process}"

    @property
    def is_in_flight_here(self) -> bool:
        return self.process == _process() and any(job.claim == self for job in list(_saving))


def claims_in(listing: Listing) -> list[Claim]:
    found = filter(None, map(_CLAIM.fullmatch, listing.names))
    return [Claim(int(match[1]), int(match[2]), match[3]) for match in found]


class Job:
    """One `Run`'s standing among the writers of its folder. Only rank 0's is used.

    It begins at each `resume`, or else at its first save.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.claim: Claim | None = None
        """That of the save in flight."""
        self._began: int | None = None
        """Nanoseconds by the wall clock, but after any job that it found, whatever the skew."""
        self._is_first = True
        self._tip = -1
        """The step that this job last saved or resumed."""
        self._seen: set[int] = set()
        """The steps that are known not to be a later job's."""
        # These two order the runs of one process, which share a clock.
        self._resumed_at: int | None = None
        self._first_saved_at: int | None = None

    @property
    def has_begun(self) -> bool:
        return self._began is not None

    @property
    def stamp(self) -> tuple[int, str] | None:
        """What this job notes in its steps. The first job of a run has nobody to stop."""
        return None if self._is_first or self._began is None else (self._began, _process())

    def begin(
        self, listing: Listing, tip: int | None, notes: Notes | None, *, resumed: bool
    ) -> None:
        """Begin at a step, if there is one, and after every job that has left a sign."""
        self._tip = -1 if tip is None else tip
        self._note_seen(listing)
        stamps = [notes.job if notes else None, self._latest_stamp(listing, self._seen)]
        earlier = [claim.began for claim in claims_in(listing)]
        earlier += [stamp[0] for stamp in stamps if stamp]
        self._began = max(time.time_ns(), max(earlier, default=0) + 1)
        self._is_first = not earlier and tip is None
        self._resumed_at = time.monotonic_ns() if resumed else None
        self._first_saved_at = None
        _saving.discard(self)

    def close(self) -> None:
        _saving.discard(self)

    def check(self, listing: Listing) -> None:
        """Raise if a later job has begun to save."""
        if any(self._yields_to(claim.began, claim.process) for claim in claims_in(listing)):
            raise self._fenced()
        if any(map(self._was_taken_over_by, list(_saving))):
            raise self._fenced()
        if stamp := self._latest_stamp(listing, self._seen):
            self._is_first = False
            if self._yields_to(*stamp):
                raise self._fenced()
        self._note_seen(listing)

    def committed(self, step: int) -> None:
        self._tip = step
        self._seen.add(step)

    def _latest_stamp(self, listing: Listing, seen: set[int]) -> tuple[int, str] | None:
        """Give the stamp of the highest step that another job may have saved, if there is one.

        The newest step may be such a one even if its number is known: a rewind frees numbers.
        """
        live = listing.own_line
        for step in reversed(live):
            if step != self._tip and (step not in seen or step == live[-1]):
                found = self._folder.examine(step)
                if found.status == "complete":
                    return found._notes.job or (0, "")
        return None

    def _note_seen(self, listing: Listing) -> None:
        # A higher number may be debris now, and another job's step by the next look.
        self._seen = {step for step in listing.own_line if step <= self._tip}

    def announce(self) -> None:
        """Count as saving from now on, for the other runs of this process."""
        self._first_saved_at = self._first_saved_at or time.monotonic_ns()
        _saving.add(self)

    def stake(self, step: int) -> None:
        assert self._began is not None
        self.claim = Claim(step, self._began, _process())
        place = self._folder.location / self.claim.name
        if place.fs:
            place.upload(partial(place.fs.pipe_file, place.path, b""), overwrite=True)
        else:
            place.parent.make_folder()
            Path(place.path).touch()

    def withdraw(self, claim: Claim) -> None:
        (self._folder.location / claim.name).remove()

    def _yields_to(self, began: int, process: str) -> bool:
        return process != _process() and (began, process) > (self._began or 0, _process())

    def _was_taken_over_by(self, other: "Job") -> bool:
        """Runs of one process may take turns, unless one has resumed what the other had saved."""
        if self._first_saved_at is None or other._resumed_at is None:
            return False
        return str(other._folder) == str(self._folder) and other._resumed_at > self._first_saved_at

    def _fenced(self) -> relume.Error:
        return FencedError(
            f"a newer job has taken over {self._folder}, so this older one is fenced off: it may "
            "save and prune there no more. End this job, or call resume to take the run back"
        )
