"""The step from which a save may take unchanged files.

Shared files share damage. So the two newest steps that a run keeps share none, and nothing is
taken from a step that is known to be damaged. The format reads a shared file back now and then.
"""

from collections.abc import Collection

from relume._formats.steps import Entry, Listing
from relume._run.divergence import diverged
from relume._run.folder import Step
from relume._run.ledger import Ledger
from relume._run.retention import Retention, best_first

Earlier = tuple[str | None, str | None]
"""The names of the step before a save, and of the step that it may take files from."""


class Reuse:
    """Rank 0's choice of the earlier steps, for one save at a time."""

    def __init__(self, retention: Retention, ledger: Ledger) -> None:
        self._retention, self._ledger = retention, ledger

    def earlier_steps(self, listing: Listing, new: Step, previous: Entry | None) -> Earlier:
        """`previous` is the step that will be the second newest, unless it is pruned."""
        if previous is None or not previous.is_own:
            return None, None
        damaged = self._ledger.known_damage(previous.step)
        if self._retention.keeps_all or (self._retention.last or 1) > 1:
            source = self._step_before(previous.step, listing, damaged)
        elif previous.step not in damaged and self._replaces(new, previous.step, listing):
            source = previous.step
        else:
            source = None
        return previous.name, None if source is None else listing.own_name(source)

    def _step_before(self, step: int, listing: Listing, damaged: Collection[int]) -> int | None:
        """A folder that has not been read may hold only the user's files."""
        older = [number for number in listing.own_line if number < step and number not in damaged]
        return max([number for number in older if number in self._ledger] or older, default=None)

    def _replaces(self, new: Step, previous: int, listing: Listing) -> bool:
        """Say whether a run that keeps only its last step by age will prune the previous one."""
        if self._retention.is_milestone(previous) or diverged(new._notes):
            return False
        if self._retention.best is None:
            return True
        metric, mode, count = self._retention.best
        steps = self._ledger.sound_among(set(listing.own_line) - {new.step})
        return previous not in best_first([*steps, new], metric, mode)[:count]
