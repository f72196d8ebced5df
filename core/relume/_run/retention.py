"""Which checkpoints a run keeps, and the removal of the rest. Only rank 0 prunes."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from math import isnan
from numbers import Integral
from typing import Literal

from relume import _api as relume
from relume._run.folder import Folder, Step

Mode = Literal["min", "max"]
_log = logging.getLogger("relume")


def best_first(steps: Iterable[Step], metric: str, mode: Mode) -> list[int]:
    """Rank the steps that have a number for the metric. Of two equals, the earlier is better."""
    sign = 1 if mode == "min" else -1
    scores = [(sign * step.metrics[metric], step.step) for step in steps if metric in step.metrics]
    numbers = [
        (score, step) for score, step in scores if isinstance(score, int) or not isnan(score)
    ]
    return [step for _, step in sorted(numbers)]


@dataclass(frozen=True)
class Retention:
    """The `keep_` options of a run. Making one refuses a rule that makes no sense."""

    last: int | None
    best: tuple[str, Mode, int] | None
    every: int | None

    def __post_init__(self) -> None:
        for name, value in (("keep_last", self.last), ("keep_every", self.every)):
            if value is not None and not _is_positive(value):
                raise ValueError(f"{name} must be None or an integer above 0, not {value!r}")
        match self.best:
            case None:
                pass
            case (str(), "min" | "max", count) if _is_positive(count):
                pass
            case _:
                raise ValueError(
                    f"keep_best must be (metric, 'min' or 'max', count above 0), not {self.best!r}"
                )

    @property
    def keeps_all(self) -> bool:
        return self.last is None and self.best is None and self.every is None

    def is_milestone(self, step: int) -> bool:
        return self.every is not None and step % self.every == 0


def _is_positive(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


class Pruner:
    """Removes steps after each commit, and remembers what it has learnt of those that stay."""

    def __init__(self, folder: Folder, retention: Retention) -> None:
        self._folder, self._retention = folder, retention
        self.skipped: set[int] = set()
        """The steps that failed verification, and have not been replaced since."""
        # These three spare a long run from reading its whole history after each save.
        self._committed: set[int] = set()
        self._milestones: dict[int, Step] = {}
        self._verified: set[int] = set()

    def forget(self) -> None:
        self._committed, self._milestones, self._verified = set(), {}, set()

    def after_commit(self, saved: int) -> None:
        self.skipped.discard(saved)
        self._milestones.pop(saved, None)
        try:
            steps = self._clear_debris()
            self.skipped.intersection_update(steps)
            if not self._retention.keeps_all:
                for step in self._superseded(steps, saved):
                    self._committed.discard(step)
                    self._folder.remove(step)
                    self.skipped.discard(step)
        except (OSError, relume.Error) as error:
            # The checkpoint is safe, and the next save prunes again.
            _log.warning("could not prune %s: %s", self._folder, error)

    def _clear_debris(self) -> list[int]:
        """Give the steps that have a checkpoint."""
        numbers = self._folder.numbers()
        self._committed.intersection_update(numbers)
        for step in numbers:
            if step in self._committed or self._folder.is_committed(step):
                self._committed.add(step)
            else:
                self._folder.clear_debris(step)
        return sorted(self._committed)

    def _superseded(self, steps: list[int], saved: int) -> list[int]:
        retention, count = self._retention, self._retention.last or 1
        found = {step: self._examine(step, recent=step in steps[-count:]) for step in steps}
        complete = {number for number, step in found.items() if step.status == "complete"}
        # What an earlier process skipped may have been replaced or repaired since.
        suspects = {number for step in found.values() for number in step._notes.skipped}
        for step in (suspects & complete) - self.skipped - self._verified - {saved}:
            (self._verified if self._is_sound(step) else self.skipped).add(step)

        sound = sorted(complete - self.skipped)
        kept = {saved, *sound[-count:], *filter(retention.is_milestone, steps)}
        if retention.best:
            metric, mode, best_count = retention.best
            kept.update(best_first((found[step] for step in sound), metric, mode)[:best_count])
        # A damaged step may be worth salvaging until there are enough sound ones after it.
        horizon = sound[-count] if len(sound) >= count else 0
        return [
            number
            for number, step in found.items()
            if number not in kept and number < horizon and self._may_remove(step)
        ]

    def _examine(self, step: int, *, recent: bool) -> Step:
        if recent or not self._retention.is_milestone(step):
            return self._folder.examine(step)
        if step not in self._milestones:
            self._milestones[step] = self._folder.examine(step)
        return self._milestones[step]

    def _is_sound(self, step: int) -> bool:
        try:
            with relume.open(self._folder.at(step)) as checkpoint:
                return checkpoint.verify()
        except relume.CorruptError:
            return False

    def _may_remove(self, step: Step) -> bool:
        if step.status == "incomplete":
            return not self._folder.is_committed(step.step)
        return step.status in ("complete", "damaged")
