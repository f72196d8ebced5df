"""Rank 0's part of a save: it admits the step, clears the way, and prunes after the commit."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from msgspec.structs import replace

from relume import _api as relume
from relume._data.warn import warn
from relume._formats.steps import Entry, Listing
from relume._run.fence import FencedError, Job, claims_in
from relume._run.folder import Folder, Notes, Step
from relume._run.omitted import Parts, refuse_changes
from relume._run.pruner import Pruner
from relume._run.retention import Retention, diverged
from relume._run.rewind import strike_off
from relume._run.strays import is_orphan, refuse_lost_manifests, refuse_other_uses

_log = logging.getLogger("relume")


@dataclass(frozen=True)
class Admission:
    """A save that may go ahead, and the folder as it was then."""

    step: int
    overwrite: bool
    notes: Notes
    listing: Listing
    previous: int | None
    """The step that this one follows."""


class Keeper:
    """Makes every change to a run's folder around a save. It serves one save at a time."""

    def __init__(self, folder: Folder, retention: Retention) -> None:
        self._folder = folder
        self.pruner, self.job = Pruner(folder, retention), Job(folder)
        self.resumed: int | None = None
        """The step that `resume` was told to take, if nothing has been saved since."""
        self._warned_of: set[str] = set()
        """The metrics that are not finite, and that the user has been told of."""

    def _begin(self, listing: Listing, newest: Entry | None) -> None:
        notes = None
        if newest:
            notes = self.pruner.recall(newest.step)._notes if newest.is_own else Notes()
        self.job.begin(listing, newest.step if newest else None, notes, resumed=False)

    def admit(
        self, step: int, notes: Notes, overwrite: bool, omitted: list[Parts], peers: Collection[int]
    ) -> Admission:
        """Refuse a save, or give its terms. `peers` are other threads' steps, saved meanwhile."""
        folder, skipped = self._folder, self.pruner.skipped
        listing = folder.list()
        if self.job.has_begun:
            self.job.check(listing)
        newest = self._newest(listing, ignoring={*peers} - {step})
        if newest is None:
            refuse_other_uses(folder)
            refuse_lost_manifests(folder, listing)
        else:
            self._require_order(listing, step, newest, overwrite)
        previous = newest
        if newest and newest.step > step:
            previous = self._newest(listing, ignoring=[n for n in listing.numbers if n > step])
        if previous and any(omitted):
            refuse_changes(omitted, folder.location / previous.name)
        notes = self._follow_metrics(step, notes, previous)
        if not self.job.has_begun:
            self._begin(listing, newest)
        if self._is_in_the_way(listing, step):
            folder.set_aside(step)
        self.job.announce()
        self.resumed = None
        return Admission(
            step=step,
            overwrite=overwrite or step in skipped or folder.own_name(step) in listing.abandoned,
            notes=replace(
                notes, skipped=sorted(skipped), job=self.job.stamp, prefix=listing.prefix
            ),
            listing=listing,
            previous=previous.step if previous else None,
        )

    def _newest(self, listing: Listing, ignoring: Collection[int]) -> Entry | None:
        numbers = sorted(set(listing.numbers) - self.pruner.skipped - set(ignoring), reverse=True)
        return next(filter(None, map(listing.live, numbers)), None)

    def _require_order(self, listing: Listing, step: int, newest: Entry, overwrite: bool) -> None:
        # While a program moves over, it may save each step with its old manager too.
        is_beside = newest.step == step and newest.name != listing.own_name(step)
        if newest.step < step or is_beside or (overwrite and newest.step == step):
            return
        earlier = (entry.step for entry in listing.newest_first() if entry.step < step)
        follows_resume = self.resumed is not None and self.resumed < step
        rewind = f"run.rewind({self.resumed if follows_resume else next(earlier, 0)})"
        if overwrite:
            warn(
                f"step {step} is saved below step {newest.step}, which a restart will still resume "
                f"and which pruning prefers; to roll back, call {rewind}, and do not overwrite"
            )
        elif newest.step == step:
            raise relume.ExistsError(
                f"{self._folder} already holds step {step}; call resume first, or pass "
                f"overwrite=True to replace it, or call {rewind} to roll back"
            )
        else:
            raise relume.ExistsError(
                f"{self._folder} already holds step {newest.step}, so step {step} would not be its "
                f"newest; call resume first, use another folder, or call {rewind} to roll back"
            )

    def _follow_metrics(self, step: int, notes: Notes, previous: Entry | None) -> Notes:
        """Warn of a divergence, and remember it through the saves that lack the metric."""
        if previous and previous.is_own:
            earlier = diverged(self.pruner.recall(previous.step)._notes)
            notes = replace(notes, diverged=sorted(earlier - notes.metrics.keys()))
        names = diverged(notes)
        if new := sorted((names - self._warned_of) & notes.metrics.keys()):
            values = ", ".join(f"{name!r} is {notes.metrics[name]}" for name in new)
            warn(
                f"at step {step}, {values}, so training may have diverged. The last step with "
                "finite metrics will not be pruned, and run.rewind goes back to it",
                UserWarning,
            )
        self._warned_of = names
        return notes

    def _is_in_the_way(self, listing: Listing, step: int) -> bool:
        """Say whether a step's place on a disk holds something that a save must not replace."""
        folder = self._folder
        if folder.location.fs or folder.own_name(step) not in listing.names:
            return False
        if folder.is_committed(step):
            return folder.is_linked(step) and folder.own_name(step) in listing.abandoned
        return folder.holds_other_format(step) or is_orphan(folder, listing, step)

    def prepare(self, admission: Admission) -> None:
        """Claim the step, and free the room that a killed job has left in use."""
        listing = admission.listing
        stale = [claim for claim in claims_in(listing) if not claim.is_in_flight_here]
        self.job.stake(admission.step)
        with self._tidying():
            self._clear_debris(listing, {claim.step for claim in stale})
            for claim in stale:
                if claim != self.job.claim:
                    self.job.withdraw(claim)
            # A job that was killed after its commit has left one step too many.
            if any(claim.step == admission.previous for claim in stale):
                self.pruner.prune(listing, spare=admission.previous)

    def _clear_debris(self, listing: Listing, claimed: set[int]) -> None:
        folder = self._folder
        busy = {claim.step for claim in claims_in(listing)} - claimed
        for step in claimed:
            if not folder.is_committed(step):
                folder.clear_debris(step)
                # If its job is alive after all, the manifest may still land, with no data.
                self.pruner.suspects.add(step)
        for step in sorted(set(listing.own_numbers) - claimed - busy, reverse=True):
            if self.pruner.is_known(step) or folder.is_committed(step):
                if folder.location.fs and folder.own_name(step) not in listing.abandoned:
                    # Each look is a request. Debris further back goes when pruning reaches it.
                    break
            elif folder.is_debris(folder.own_name(step)) or not folder.at(step).listing():
                folder.clear_debris(step)

    def finish(self, admission: Admission) -> None:
        """Follow a commit. A job that was fenced off meanwhile prunes nothing."""
        folder, step = self._folder, admission.step
        name = folder.own_name(step)
        self.pruner.remember(Step(step, folder.path(name), "complete", _notes=admission.notes))
        self.job.committed(step)
        # Until this, a step that has taken an abandoned number still counts as abandoned.
        strike_off(folder, admission.listing.abandoned.keys() & {name})
        try:
            with self._tidying():
                listing = folder.list()
                self.job.check(listing)
                self.pruner.prune(listing, spare=step)
        except FencedError:
            # The newer job may have cleared this step's data, taking it for debris.
            with self._tidying():
                if not folder.is_sound(step):
                    folder.remove(step)
            raise

    def explain(self, failure: Exception) -> None:
        """Raise the fence's error, if a newer job is why a save has failed."""
        try:
            self.job.check(self._folder.list())
        except FencedError as fenced:
            raise fenced from failure
        except (OSError, relume.Error):
            return

    def release(self, *, committed: bool) -> None:
        """End a save. Its claim stays if it has left files, to prove that they are debris."""
        claim, self.job.claim = self.job.claim, None
        if claim:
            with self._tidying():
                folder, step = self._folder, claim.step
                if committed or folder.is_committed(step) or not folder.at(step).listing():
                    self.job.withdraw(claim)

    @contextmanager
    def _tidying(self) -> Iterator[None]:
        """No checkpoint depends on what is done here, and the next save tries again."""
        try:
            yield
        except FencedError:
            raise
        except (OSError, relume.Error) as error:
            _log.warning("could not prune %s: %s", self._folder, error)
