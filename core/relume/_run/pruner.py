"""Applies a run's rules of retention, at a cost that does not grow with the run.

On a disk, each step that a decision rests on is read afresh. In a store each look is a request, so
a save is *thrifty*: it goes by the ledger, and leaves what it has not read for a later save. Either
way, a step is read again just before it is removed.
"""

from math import inf

from relume._formats.steps import Listing
from relume._run.divergence import diverged, last_finite
from relume._run.fence import claims_in
from relume._run.folder import Folder, Step
from relume._run.ledger import Ledger
from relume._run.retention import Retention, best_first
from relume._run.rewind import strike_off

# What one thrifty pass may look at.
_NEWEST_CHECKED = 3
_MILESTONES_READ = 2
_UNFINISHED_CLEARED = 1


class Pruning:
    """One pass over one listing of a run. `spare` is a step that stays, whatever the rules say."""

    def __init__(
        self,
        folder: Folder,
        retention: Retention,
        ledger: Ledger,
        listing: Listing,
        *,
        spare: int | None = None,
        thrifty: bool = False,
    ) -> None:
        self._folder, self._retention, self._ledger = folder, retention, ledger
        self._listing, self._spare, self._is_thrifty = listing, spare, thrifty
        ledger.keep_only(set(listing.numbers))
        self._settled = set(ledger.settled) if thrifty else set()
        self._live = [step for step in listing.own_line if step not in self._settled]
        self._read_now: dict[int, Step] = {}

    def run(self, *, dry_run: bool = False) -> list[int]:
        """Remove what no rule keeps, and give those steps."""
        if self._retention.keeps_all:
            return []
        going = self._superseded()
        if dry_run:
            return [step.step for step in going if step.status != "incomplete"]
        removed = [step.step for step in going if self._remove(step)]
        listing = self._listing
        names = set(map(listing.own_name, removed))
        gone = {name for name in listing.abandoned if name in names or name not in listing.names}
        strike_off(self._folder, gone)
        return removed

    def study(self) -> None:
        """Read what the next pass will need, and remove nothing."""
        if not self._retention.keeps_all and (recent := self._recent()):
            self._older_than(recent[-1])

    def _superseded(self) -> list[Step]:
        recent = self._recent()
        if len(recent) < (self._retention.last or 1):
            return []
        # A damaged step may be worth salvaging until there are enough sound ones after it.
        newest, horizon = recent[0], recent[-1]
        older = self._older_than(horizon)
        self._ledger.verify_suspects({*recent, *older}, self._spare)
        if self._ledger.skipped.intersection(recent):
            return self._superseded()
        notes = self._ledger.recall(newest)._notes
        kept = {self._spare, *self._best(older)}
        if metrics := diverged(notes):
            kept.add(last_finite(self._ledger.sound_among(self._live), metrics))
        steps = {step for step in older if step not in kept} | self._abandoned_before(horizon)
        steps -= {claim.step for claim in claims_in(self._listing)}
        found = map(self._read, sorted(steps))
        return [step for step in found if self._may_remove(step, notes.orphans)]

    def _recent(self) -> list[int]:
        """Give the steps that `keep_last` counts, newest first."""
        recent: list[int] = []
        for step in reversed(self._live):
            if len(recent) == (self._retention.last or 1):
                break
            if step not in self._ledger.skipped and self._counts(step, place=len(recent)):
                recent.append(step)
        return recent

    def _counts(self, step: int, place: int) -> bool:
        if self._is_thrifty and place >= _NEWEST_CHECKED and step not in self._ledger:
            # So far back, a folder that has not been read is taken for a step.
            return True
        is_remembered = step == self._spare or (self._is_thrifty and place >= _NEWEST_CHECKED)
        found = self._ledger.recall(step) if is_remembered else self._read(step)
        return found.status == "complete"

    def _older_than(self, horizon: int) -> list[int]:
        """Give the steps that only their metrics can keep, having put them in the ledger."""
        older, unfinished = [], 0
        for step in reversed(self._live):
            if step >= horizon or self._retention.is_milestone(step):
                continue
            if self._is_thrifty and step in self._ledger:
                older.append(step)
            # A run may have any number of folders that hold only the user's files.
            elif not self._is_thrifty or unfinished < _UNFINISHED_CLEARED:
                unfinished += self._read(step).status == "incomplete"
                older.append(step)
        return older

    def _best(self, older: list[int]) -> list[int]:
        """A step that is still unread can only push another out, so until then too much is kept."""
        if self._retention.best is None:
            return []
        metric, mode, count = self._retention.best

        def ranking() -> list[int]:
            return best_first(self._ledger.sound_among(self._live), metric, mode)[:count]

        if set(older).intersection(ranking()):
            unread = [step for step in reversed(self._live) if step not in self._ledger]
            for step in unread[:_MILESTONES_READ] if self._is_thrifty else unread:
                self._read(step)
        if not self._is_thrifty:
            # A milestone that pushes a step out must still be there to stand in for it.
            for step in filter(self._retention.is_milestone, ranking()):
                self._read(step)
        return ranking()

    def _abandoned_before(self, horizon: int) -> set[int]:
        """Give the steps of the lines that were left before this step."""
        forks = self._listing.abandoned
        steps = set(self._listing.own_numbers) - self._settled
        return {step for step in steps if forks.get(self._listing.own_name(step), inf) < horizon}

    def _read(self, step: int) -> Step:
        if step not in self._read_now:
            self._read_now[step] = self._ledger.read(step)
        return self._read_now[step]

    def _may_remove(self, step: Step, orphans: list[int]) -> bool:
        if step.status == "incomplete" and step.step in orphans:
            self._ledger.note_settled(step.step)
            return False
        return step.status != "unknown" and not self._folder.is_linked(step.step)

    def _remove(self, step: Step) -> bool:
        if step.status == "incomplete":
            self._folder.clear_debris(step.step)
            removed = False
        else:
            removed = self._folder.remove(step.step)
        self._ledger.note_settled(step.step)
        return removed
