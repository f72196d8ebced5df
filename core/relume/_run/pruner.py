"""Applies a run's rules of retention, at a cost that does not grow with the run."""

from collections.abc import Iterable
from math import inf

from relume._formats.steps import Listing
from relume._run.fence import claims_in
from relume._run.folder import Folder, Step
from relume._run.retention import Retention, best_first, diverged, last_finite
from relume._run.rewind import strike_off

_REREAD_IN_A_STORE = 3
"""So many of the newest manifests are read again at each save. On a disk, all that count are."""
_MILESTONES_READ_IN_A_STORE = 2


class Pruner:
    """Removes superseded steps, and remembers what it has read of those that stay."""

    def __init__(self, folder: Folder, retention: Retention) -> None:
        self._folder, self._retention = folder, retention
        self.skipped: set[int] = set()
        """The steps that failed verification, and have not been replaced since."""
        self.suspects: set[int] = set()
        """The steps that must be verified before they count."""
        self._known: dict[int, Step] = {}
        self._verified: set[int] = set()

    def forget(self) -> None:
        self._known, self._verified = {}, set()

    def recall(self, step: int) -> Step:
        """Describe a step as it was when it was last read."""
        return self._known.get(step) or self._read(step)

    def is_known(self, step: int) -> bool:
        return step in self._known

    def remember(self, saved: Step) -> None:
        self._known[saved.step] = saved
        self._verified.add(saved.step)
        self.skipped.discard(saved.step)

    def prune(
        self, listing: Listing, *, spare: int | None, thorough: bool = False, dry_run: bool = False
    ) -> list[int]:
        """Remove what no rule keeps, and give those steps. Only `thorough` reads without limit."""
        present = set(listing.own_numbers)
        self.skipped &= present
        self._verified &= present
        self._known = {step: found for step, found in self._known.items() if step in present}
        if self._retention.keeps_all:
            return []
        is_thrifty = bool(self._folder.location.fs) and not thorough
        superseded = self._superseded(listing, spare, is_thrifty)
        if dry_run:
            return [step.step for step in superseded if step.status != "incomplete"]
        removed = [step.step for step in superseded if self._remove(step)]
        names = set(map(listing.own_name, removed))
        gone = {name for name in listing.abandoned if name in names or name not in listing.names}
        strike_off(self._folder, gone)
        return removed

    def _superseded(self, listing: Listing, spare: int | None, is_thrifty: bool) -> list[Step]:
        retention, count = self._retention, self._retention.last or 1
        live = listing.own_line
        recent = self._recent(live, spare, _REREAD_IN_A_STORE if is_thrifty else inf)
        if len(recent) < count:
            return []
        # A damaged step may be worth salvaging until there are enough sound ones after it.
        horizon = recent[-1]
        older = [step for step in live if step < horizon and not retention.is_milestone(step)]
        cached = {step for step in older if is_thrifty and step in self._known}
        found = [self._known[step] if step in cached else self._read(step) for step in older]
        self._verify_suspects([*recent, *older], spare)
        if self.skipped.intersection(recent):
            return self._superseded(listing, spare, is_thrifty)
        busy = {claim.step for claim in claims_in(listing)}
        kept = {spare, *busy, *self._kept_for_metrics(live, older, recent[0], is_thrifty)}
        # What is about to go is judged as it is now, and not as it was remembered.
        going = [self._read(s.step) if s.step in cached else s for s in found if s.step not in kept]
        going += [
            self._folder.examine(step)
            for step in listing.own_numbers
            if step not in busy and listing.abandoned.get(listing.own_name(step), inf) < horizon
        ]
        return sorted(filter(self._may_remove, going), key=lambda step: step.step)

    def _recent(self, live: list[int], spare: int | None, rereads: float) -> list[int]:
        """Give the steps that `keep_last` counts, newest first."""
        recent: list[int] = []
        for step in reversed(live):
            if len(recent) == (self._retention.last or 1):
                break
            if len(recent) < rereads and not (step == spare and step in self._known):
                if self._read(step).status != "complete":
                    continue
            # Further back, a folder that has not been read is taken for a step.
            elif step in self._known and self._known[step].status != "complete":
                continue
            if step not in self.skipped:
                recent.append(step)
        return recent

    def _kept_for_metrics(
        self, live: list[int], older: list[int], newest: int, is_thrifty: bool
    ) -> list[int | None]:
        """Give the best steps, and the last one before a divergence.

        A step that has not been read can only push another out, so too much is kept until it is.
        """
        kept: list[int | None] = []
        if rule := self._retention.best:
            metric, mode, count = rule
            if set(older).intersection(best_first(self._sound(live), metric, mode)[:count]):
                unread = [step for step in reversed(live) if step not in self._known]
                for step in unread[:_MILESTONES_READ_IN_A_STORE] if is_thrifty else unread:
                    self._read(step)
            # A milestone that pushes a step out must still be there to stand in for it.
            for step in [] if is_thrifty else best_first(self._sound(live), metric, mode)[:count]:
                if self._retention.is_milestone(step) and step != newest:
                    self._read(step)
            kept += best_first(self._sound(live), metric, mode)[:count]
        if metrics := diverged(self.recall(newest)._notes):
            kept.append(last_finite(self._sound(live), metrics))
        return kept

    def _sound(self, steps: Iterable[int]) -> list[Step]:
        known = (self._known[s] for s in steps if s in self._known and s not in self.skipped)
        return [step for step in known if step.status == "complete"]

    def _verify_suspects(self, steps: list[int], spare: int | None) -> None:
        """What an earlier process skipped may have been replaced or repaired since."""
        self.suspects.update(
            step for found in self._known.values() for step in found._notes.skipped
        )
        for step in sorted(self.suspects - self.skipped - self._verified - {spare}):
            is_there = step in steps or step in self._known
            if is_there and self.recall(step).status == "complete":
                (self._verified if self._folder.is_sound(step) else self.skipped).add(step)

    def _read(self, step: int) -> Step:
        found = self._folder.examine(step)
        if found.status == "incomplete":
            self._known.pop(step, None)
        else:
            self._known[step] = found
        return found

    def _may_remove(self, step: Step) -> bool:
        return step.status != "unknown" and not self._folder.is_linked(step.step)

    def _remove(self, step: Step) -> bool:
        self._known.pop(step.step, None)
        if step.status == "incomplete":
            self._folder.clear_debris(step.step)
            return False
        removed = self._folder.remove(step.step)
        self.skipped.discard(step.step)
        return removed
