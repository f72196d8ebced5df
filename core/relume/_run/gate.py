"""Whether a save may go ahead, and on what terms. Rank 0 decides, before `save` returns."""

from collections.abc import Collection
from dataclasses import dataclass

from msgspec.structs import replace

from relume import _api as relume
from relume._data.warn import warn
from relume._formats.steps import Entry, Listing
from relume._run.divergence import diverged, warn_of_divergence
from relume._run.fence import Job, claims_in
from relume._run.folder import Folder, Notes, Step
from relume._run.ledger import Ledger
from relume._run.omitted import Parts, refuse_changes
from relume._run.reuse import Earlier, Reuse
from relume._run.strays import is_orphan, refuse_lost_manifests, refuse_other_uses
from relume._save.steps import Series


@dataclass(frozen=True)
class Admission:
    """A save that may go ahead, and the folder as it was then."""

    step: int
    overwrite: bool
    notes: Notes
    listing: Listing
    previous: int | None
    """The step that this one follows."""
    supersedes: bool
    """An older job has gone past this step meanwhile. Its later steps give way after the commit."""
    earlier: Earlier | None
    """None if the run has no reuse."""


class Gate:
    """Admits one save at a time, and moves aside what that save must not replace."""

    def __init__(self, folder: Folder, ledger: Ledger, job: Job, reuse: Reuse | None) -> None:
        self._folder, self._ledger, self._job, self._reuse = folder, ledger, job, reuse
        self.named_step: int | None = None
        """The step that `resume` was told to take, if nothing has been saved since."""
        self._warned_of: set[str] = set()
        """The metrics that are not finite, and that the user has been told of."""

    def admit(
        self,
        step: int,
        notes: Notes,
        overwrite: bool,
        peers: Collection[int],
        series: Series,
        omitted: list[Parts],
    ) -> Admission:
        """Refuse a save, or give its terms. `peers` are other threads' steps, saved meanwhile."""
        folder, job, skipped = self._folder, self._job, self._ledger.skipped
        listing = folder.list_for_save()
        if job.has_begun:
            job.check(listing)
            job.check_own_step(listing, series.wrote_last)
            job.check_line(listing, step)
        previous = newest = self._newest(listing, ignoring={*peers} - {step})
        supersedes = False
        if newest is None:
            refuse_other_uses(folder)
            notes = replace(notes, orphans=refuse_lost_manifests(folder, listing))
        elif newest.step >= step:
            supersedes = newest.is_own and job.supersedes(newest.step)
            if supersedes:
                self._warn_of_older_job(step, newest)
            else:
                self._require_order(listing, step, newest, overwrite)
            previous = self._newest(listing, ignoring=[n for n in listing.numbers if n > step])
        if previous and any(omitted):
            refuse_changes(omitted, folder.location / previous.name)
        notes = self._carried_on(notes, previous, listing)
        warn_of_divergence(step, notes, self._warned_of)
        self._warned_of = diverged(notes)
        if not job.has_begun:
            job.begin(listing, newest.step if newest else None, self._notes_of(newest))
        is_claimed = any(claim.step == step and not claim.is_ours for claim in claims_in(listing))
        if not is_claimed and self._is_in_the_way(listing, step):
            folder.set_aside(step)
        job.announce()
        self.named_step = None
        # An older job's save of this step may still commit before this one begins.
        is_free = (
            is_claimed
            or supersedes
            or step in skipped
            or listing.own_name(step) in listing.abandoned
        )
        return Admission(
            step=step,
            overwrite=overwrite or is_free,
            notes=replace(notes, skipped=sorted(skipped), job=job.stamp, prefix=listing.prefix),
            listing=listing,
            previous=previous.step if previous else None,
            supersedes=supersedes,
            earlier=self._earlier(listing, step, notes, None if peers else newest),
        )

    def _earlier(
        self, listing: Listing, step: int, notes: Notes, newest: Entry | None
    ) -> Earlier | None:
        """A step that is not to be the newest has neighbours on both sides, and takes nothing."""
        if self._reuse is None:
            return None
        if newest and newest.step == step:
            newest = self._newest(listing, ignoring=[step])
        previous = newest if newest and newest.step < step else None
        new = Step(step, self._folder.path(listing.own_name(step)), "complete", _notes=notes)
        return self._reuse.earlier_steps(listing, new, previous)

    def _newest(self, listing: Listing, ignoring: Collection[int]) -> Entry | None:
        numbers = sorted(set(listing.numbers) - self._ledger.skipped - set(ignoring), reverse=True)
        return next(filter(None, map(listing.live, numbers)), None)

    def _notes_of(self, entry: Entry | None) -> Notes:
        return self._ledger.recall(entry.step)._notes if entry and entry.is_own else Notes()

    def _carried_on(self, notes: Notes, previous: Entry | None, listing: Listing) -> Notes:
        """Add what the step before has noted, and what still holds."""
        earlier = self._notes_of(previous)
        return replace(
            notes,
            diverged=sorted(diverged(earlier) - notes.metrics.keys()),
            orphans=[
                n for n in notes.orphans or earlier.orphans if listing.own_name(n) in listing.names
            ],
        )

    def _warn_of_older_job(self, step: int, newest: Entry) -> None:
        warn(
            f"an older job has saved step {newest.step} into {self._folder} since this one "
            f"resumed. That job is now fenced off, and its steps from {step} on give way",
            UserWarning,
        )

    def _require_order(self, listing: Listing, step: int, newest: Entry, overwrite: bool) -> None:
        # While a program moves over, it may save each step with its old manager too.
        if newest.step == step and (overwrite or newest.name != listing.own_name(step)):
            return
        earlier = (entry.step for entry in listing.newest_first() if entry.step < step)
        follows_resume = self.named_step is not None and self.named_step < step
        rewind = f"run.rewind({self.named_step if follows_resume else next(earlier, 0)})"
        if overwrite:
            warn(
                f"step {step} is saved below step {newest.step}, which a restart will still resume "
                f"and which pruning prefers. To go on from it, call run.rewind({step}) after this "
                f"save. Next time call {rewind} first, and do not overwrite"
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

    def _is_in_the_way(self, listing: Listing, step: int) -> bool:
        """Say whether a step's place holds something that a save must not replace."""
        folder = self._folder
        if listing.own_name(step) not in listing.names:
            return False
        if folder.is_committed(step):
            return folder.is_linked(step) and listing.own_name(step) in listing.abandoned
        return folder.holds_other_format(step) or is_orphan(folder, listing, step)
