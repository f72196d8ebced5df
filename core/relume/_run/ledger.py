"""What a run has learnt of its steps, so that a save need not read them all again."""

from collections.abc import Collection, Iterable

from relume._run.folder import Folder, Step


class Ledger:
    """One `Run`'s memory of its own steps. Other processes may outdate it; `read` never is."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.skipped: set[int] = set()
        """The steps that failed verification, and have not been replaced since."""
        self.noticed: set[int] = set()
        """The steps that a look by this process alone found damaged. They lend no files."""
        self.suspects: set[int] = set()
        """The steps that must be verified before they count."""
        self.settled: set[int] = set()
        """The steps that pruning is done with. A folder stays while it holds other files."""
        self._known: dict[int, Step] = {}
        self._verified: set[int] = set()

    def __contains__(self, step: int) -> bool:
        return step in self._known

    def forget(self) -> None:
        """Forget what can be read again. What is known of damage stays."""
        self._known, self._verified, self.settled = {}, set(), set()

    def keep_only(self, present: set[int]) -> None:
        self.skipped &= present
        self.settled &= present
        self._verified &= present
        self._known = {step: found for step, found in self._known.items() if step in present}

    def read(self, step: int) -> Step:
        """Describe a step as it is now."""
        found = self._folder.examine(step)
        if found.status == "incomplete":
            self._known.pop(step, None)
        else:
            self._known[step] = found
        return found

    def recall(self, step: int) -> Step:
        """Describe a step as it was when it was last read."""
        return self._known.get(step) or self.read(step)

    def note_saved(self, saved: Step) -> None:
        self._known[saved.step] = saved
        self._verified.add(saved.step)
        self.skipped.discard(saved.step)
        self.noticed.discard(saved.step)
        self.settled.discard(saved.step)

    def note_settled(self, step: int) -> None:
        self._known.pop(step, None)
        self.skipped.discard(step)
        self.settled.add(step)

    def known_damage(self, as_of: int) -> set[int]:
        """Give the steps that this run knows to be damaged, or that the writer of a step did."""
        return self.skipped | self.noticed | set(self.recall(as_of)._notes.skipped) - {as_of}

    def sound_among(self, steps: Iterable[int]) -> list[Step]:
        """Give those that have been read, and that have shown no damage."""
        known = (self._known[s] for s in steps if s in self._known and s not in self.skipped)
        return [step for step in known if step.status == "complete"]

    def verify_suspects(self, steps: Collection[int], spare: int | None) -> None:
        """What an earlier process skipped may have been replaced or repaired since."""
        for found in self._known.values():
            self.suspects.update(found._notes.skipped)
        for step in sorted(self.suspects - self.skipped - self._verified - {spare}):
            is_there = step in steps or step in self._known
            if is_there and self.recall(step).status == "complete":
                (self._verified if self._folder.is_sound(step) else self.skipped).add(step)
