"""Of two jobs that save into one run, the one that began later goes on, and the other is stopped.

A job shows when it began in two ways: by a claim, which is an empty file that lasts as long as one
save does, and in the notes of the steps that it commits. Each save looks for both before it writes,
and again before it prunes. A job that only reads shows nothing, and so stops nobody.
"""

import os
import re
import secrets
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from weakref import WeakSet

from relume import _api as relume
from relume._formats.steps import Listing
from relume._run.folder import Folder, Notes
from relume.plugin import Location

_CLAIM = re.compile(r"\.relume-saving-([0-9]+)-([0-9]+)-([0-9a-f]+)")
_saving: WeakSet["Job"] = WeakSet()
"""The open runs of this process that have begun to save."""


class FencedError(relume.ExistsError):
    """A job that began later saves into this run, or another program has rewound it."""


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
    def is_ours(self) -> bool:
        return self.process == _process()

    @property
    def is_in_flight_here(self) -> bool:
        return self.is_ours and any(job.claim == self for job in list(_saving))


def claims_in(listing: Listing) -> list[Claim]:
    found = filter(None, map(_CLAIM.fullmatch, listing.names))
    return [Claim(int(match[1]), int(match[2]), match[3]) for match in found]


@dataclass(frozen=True)
class _Resume:
    """Where a job took up the run. What is saved beyond that, and not by it, is a rival's."""

    is_newest: bool
    """It was not told which step to take, and there was one."""
    follows_first_job: bool
    abandoned: Collection[str]
    time: int
    """By the monotonic clock, which orders the runs of one process."""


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
        self._is_tip_on_line = True
        """False if the job chose to resume a step that was abandoned already."""
        self._highest = -1
        """The highest that it has."""
        self._seen: set[int] = set()
        """The steps that are known not to be a later job's."""
        self._resume: _Resume | None = None
        self._first_saved_at: int | None = None
        """By the monotonic clock."""

    @property
    def has_begun(self) -> bool:
        return self._began is not None

    @property
    def stamp(self) -> tuple[int, str] | None:
        """What this job notes in its steps. The first job of a run has nobody to stop."""
        return None if self._is_first or self._began is None else (self._began, _process())

    def begin(self, listing: Listing, tip: int | None, notes: Notes) -> None:
        """Begin at a step, if there is one, and after every job that has left a sign."""
        self._tip = self._highest = -1 if tip is None else tip
        self._is_tip_on_line = listing.own_name(self._tip) not in listing.abandoned
        self._note_seen(listing)
        earlier = [claim.began for claim in claims_in(listing)]
        earlier += [stamp[0] for stamp in (notes.job, self._rivals_stamp(listing)) if stamp]
        self._began = max(time.time_ns(), max(earlier, default=0) + 1)
        self._is_first = not earlier and tip is None
        self._resume = self._first_saved_at = None
        _saving.discard(self)

    def resume(self, listing: Listing, tip: int | None, notes: Notes, *, is_named: bool) -> None:
        self.begin(listing, tip, notes)
        self._resume = _Resume(
            is_newest=tip is not None and not is_named,
            follows_first_job=notes.job is None,
            abandoned=listing.abandoned,
            time=time.monotonic_ns(),
        )

    def close(self) -> None:
        _saving.discard(self)

    def check(self, listing: Listing) -> None:
        """Raise if a later job has begun to save."""
        if any(self._yields_to(claim.began, claim.process) for claim in claims_in(listing)):
            raise self._fenced()
        if any(map(self._was_taken_over_by, list(_saving))):
            raise self._fenced()
        if stamp := self._rivals_stamp(listing):
            self._is_first = False
            if self._yields_to(*stamp):
                raise self._fenced()
        self._note_seen(listing)

    def check_own_step(self, listing: Listing, wrote_last: Callable[[Location], bool]) -> None:
        """Raise if a later job has replaced this one's newest step, which no listing shows."""
        if listing.own_line[-1:] == [self._tip] and not wrote_last(self._folder.at(self._tip)):
            stamp = self._folder.examine(self._tip)._notes.job
            if stamp and self._yields_to(*stamp):
                raise self._fenced()

    def check_line(self, listing: Listing, step: int) -> None:
        """Raise if another program has rewound the run, and this job would go on regardless."""
        fork = listing.abandoned.get(listing.own_name(self._tip))
        if fork is not None and step > self._tip and self._is_tip_on_line:
            raise FencedError(
                f"{self._folder} was rewound to step {fork} under this job, so step {step} would "
                "bring the abandoned line back; call resume, or start the job again"
            )

    def rewound(self, step: int) -> None:
        self._tip = min(self._tip, step)

    def supersedes(self, step: int) -> bool:
        """Say whether an older job has saved this step since this one resumed."""
        resume = self._resume
        if not (resume and resume.is_newest) or step <= self._highest:
            return False
        found = self._folder.examine(step)
        if found.status != "complete" or self._folder.own_name(step) in resume.abandoned:
            return False
        stamp = found._notes.job
        if not (stamp[0] < (self._began or 0) if stamp else resume.follows_first_job):
            return False
        if neighbours := [job for job in list(_saving) if self._shares_folder_with(job)]:
            return all(job._was_taken_over_by(self) for job in neighbours)
        return stamp is None or stamp[1] != _process()

    def committed(self, step: int) -> None:
        self._tip, self._highest = step, max(step, self._highest)
        self._is_tip_on_line = True
        self._seen.add(step)

    def _rivals_stamp(self, listing: Listing) -> tuple[int, str] | None:
        """Give the stamp of the highest step that another job may have saved, if there is one.

        The newest step may be such a one even if its number is known: a rewind frees numbers.
        """
        live = listing.own_line
        for step in reversed(live):
            if step != self._tip and (step not in self._seen or step == live[-1]):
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
            place.put(b"", overwrite=True)
        else:
            place.parent.make_folder()
            Path(place.path).touch()

    def withdraw(self, claim: Claim) -> None:
        (self._folder.location / claim.name).remove()

    def _yields_to(self, began: int, process: str) -> bool:
        return process != _process() and (began, process) > (self._began or 0, _process())

    def _was_taken_over_by(self, other: "Job") -> bool:
        """Runs of one process may take turns, unless one has resumed what the other had saved."""
        if self._first_saved_at is None or other._resume is None:
            return False
        return self._shares_folder_with(other) and other._resume.time > self._first_saved_at

    def _shares_folder_with(self, other: "Job") -> bool:
        return other is not self and str(other._folder) == str(self._folder)

    def _fenced(self) -> relume.Error:
        return FencedError(
            f"a newer job has taken over {self._folder}, so this older one is fenced off: it may "
            "save and prune there no more. End this job, or call resume to take the run back"
        )
