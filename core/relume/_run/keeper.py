"""Rank 0's part of an admitted save: it clears the way first, and prunes after the commit."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from relume import _api as relume
from relume._formats.steps import Listing
from relume._run.fence import FencedError, Job, claims_in
from relume._run.folder import Folder, Step
from relume._run.gate import Admission
from relume._run.ledger import Ledger
from relume._run.pruner import Pruning
from relume._run.retention import Retention
from relume._run.rewind import abandon_if_rewound, rewind, strike_off

_log = logging.getLogger("relume")


class Keeper:
    """Makes the changes to a run's folder around a save. It serves one save at a time."""

    def __init__(self, folder: Folder, retention: Retention, ledger: Ledger, job: Job) -> None:
        self._folder, self._retention, self.ledger, self._job = folder, retention, ledger, job
        self._verified: int | None = None
        """The step that `resume` has just verified, until the next save."""

    def follow_resume(self, listing: Listing, step: int | None) -> None:
        """In a store, read now what the first save would have to."""
        self._verified = step
        if self._folder.location.fs:
            self._folder.remember(listing)
            with self._tidying():
                self._pruning(listing, spare=step).study()

    def prune(self, *, dry_run: bool) -> list[int]:
        """Prune outside a save, reading all that there is to read."""
        self.ledger.forget()
        pruning = Pruning(self._folder, self._retention, self.ledger, self._folder.list())
        return pruning.run(dry_run=dry_run)

    def prepare(self, admission: Admission) -> None:
        """Claim the step, and free the room that a killed job has left in use."""
        listing, previous = admission.listing, admission.previous
        stale = [claim for claim in claims_in(listing) if not claim.is_in_flight_here]
        claimed = {claim.step for claim in stale}
        verified, self._verified = self._verified, None
        self._job.stake(admission.step)
        with self._tidying():
            self._clear_claimed(claimed)
            self._clear_unclaimed(listing, previous)
            # A kill after a commit leaves one step too many. A store has room until this commit.
            is_trusted = previous is not None and previous in {*claimed, verified}
            if is_trusted and not self._folder.location.fs:
                self._pruning(listing, spare=previous).run()
            for claim in stale:
                if claim != self._job.claim:
                    self._job.withdraw(claim)

    def _clear_claimed(self, steps: set[int]) -> None:
        for step in steps:
            if step not in self.ledger and not self._folder.is_committed(step):
                self._folder.clear_debris(step)
                # If its job is alive after all, the manifest may still land, with no data.
                self.ledger.suspects.add(step)

    def _clear_unclaimed(self, listing: Listing, previous: int | None) -> None:
        """Clear the folders whose own content proves that they are debris."""
        folder = self._folder
        steps = set(listing.own_numbers)
        if folder.location.fs:
            # Each look is a request. Debris further back goes when pruning reaches it.
            steps = {step for step in listing.own_line if previous is None or step > previous}
        for step in steps - {claim.step for claim in claims_in(listing)}:
            if step in self.ledger or folder.is_committed(step):
                continue
            if folder.is_debris(listing.own_name(step)) or not folder.at(step).listing():
                folder.clear_debris(step)

    def finish(self, admission: Admission) -> None:
        """Follow a commit. A job that was fenced off or rewound meanwhile prunes nothing."""
        folder, step = self._folder, admission.step
        name = folder.own_name(step)
        self.ledger.note_saved(Step(step, folder.path(name), "complete", _notes=admission.notes))
        self._job.committed(step)
        # Until this, a step that has taken an abandoned number still counts as abandoned.
        strike_off(folder, admission.listing.abandoned.keys() & {name})
        try:
            with self._tidying():
                listing = folder.list_for_save()
                fork = abandon_if_rewound(step, admission.listing, listing)
                self._job.check(listing)
                if fork is not None:
                    raise FencedError(
                        f"{folder} was rewound to step {fork} while this job saved step {step}, "
                        "which is abandoned too; call resume, or start the job again"
                    )
                # Only now: the older job may have pruned the step that this one resumed.
                if admission.supersedes and rewind(folder, step):
                    listing = folder.list_for_save()
                self._pruning(listing, spare=step).run()
        except FencedError:
            with self._tidying():
                self._remove_if_hollow(admission)
            raise

    def _remove_if_hollow(self, admission: Admission) -> None:
        """The newer job may have cleared this step's data, taking it for debris."""
        folder, step = self._folder, admission.step
        if folder.is_sound(step):
            return
        # It may also be replacing the step, or have done so.
        if any(claim.step == step and not claim.is_ours for claim in claims_in(folder.list())):
            return
        if folder.examine(step)._notes.job == admission.notes.job:
            folder.remove(step)

    def explain(self, failure: Exception) -> None:
        """Raise the fence's error, if a newer job is why a save has failed."""
        try:
            self._job.check(self._folder.list())
        except FencedError as fenced:
            raise fenced from failure
        except (OSError, relume.Error):
            return

    def release(self, *, committed: bool) -> None:
        """End a save. Its claim stays if it has left files, to prove that they are debris."""
        claim, self._job.claim = self._job.claim, None
        if claim:
            with self._tidying():
                folder, step = self._folder, claim.step
                if committed or folder.is_committed(step) or not folder.at(step).listing():
                    self._job.withdraw(claim)

    def _pruning(self, listing: Listing, spare: int | None) -> Pruning:
        folder, thrifty = self._folder, bool(self._folder.location.fs)
        return Pruning(folder, self._retention, self.ledger, listing, spare=spare, thrifty=thrifty)

    @contextmanager
    def _tidying(self) -> Iterator[None]:
        """No checkpoint depends on what is done here, and the next save tries again."""
        try:
            yield
        except FencedError:
            raise
        except (OSError, relume.Error) as error:
            _log.warning("could not prune %s: %s", self._folder, error)
