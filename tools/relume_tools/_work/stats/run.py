"""Measures a run's steps in order, and finds the one where it went wrong."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median

import relume
from relume import Checkpoint
from relume_tools._state.runs import Step, was_pruned
from relume_tools._state.sizes import Progress
from relume_tools._work.stats.checkpoint import Measures, Selection, bytes_to_measure, measure

_JUMP_FACTOR = 10
_USUAL_OVER = 5
"""The usual drift is the median of at most so many steps, and of at least two."""


@dataclass(frozen=True)
class Jump:
    """A step at which the weights moved far more than they had been moving."""

    step: int
    before: int
    factor: float


@dataclass(frozen=True)
class MeasuredStep:
    """One step that could be read."""

    step: int
    path: str
    metrics: dict[str, int | float]
    measures: Measures


@dataclass(frozen=True)
class Course:
    """How a run went: the steps that were measured, and why the others were not."""

    steps: list[MeasuredStep]
    unreadable: dict[int, str]

    @property
    def first_nan(self) -> MeasuredStep | None:
        return next((step for step in self.steps if step.measures.with_nan), None)

    @property
    def first_inf(self) -> MeasuredStep | None:
        return next((step for step in self.steps if step.measures.with_inf), None)

    @property
    def last_finite(self) -> int | None:
        """The step before the first that went wrong. None if none did, or if the very first did."""
        if not self.steps or self.steps[0].measures.with_nan:
            return None
        # An infinity that was always there belongs to the model.
        usual = set(self.steps[0].measures.with_inf)
        for before, step in pairwise(self.steps):
            if step.measures.with_nan or not usual.issuperset(step.measures.with_inf):
                return before.step
        return None

    @property
    def last_jump(self) -> Jump | None:
        """The start of the latest stretch of jumps. A run often has one well before its NaN."""
        recent: list[tuple[float, int]] = []
        jump, is_jumping = None, False
        for before, step in pairwise(self.steps):
            if not (drift := step.measures.weights.drift):
                continue
            gap = step.step - before.step
            # A longer gap explains more drift. A shorter one need not bring less.
            usual = [earlier * max(1, gap / span) for earlier, span in recent[-_USUAL_OVER:]]
            factor = drift / median(usual) if len(usual) > 1 else 1
            if factor > _JUMP_FACTOR and not is_jumping:
                jump = Jump(step.step, before.step, factor)
            is_jumping = factor > _JUMP_FACTOR
            recent.append((drift, gap))
        return jump


def measure_run(
    steps: Sequence[Step], selection: Selection, *, by_leaf: bool, trust: bool, progress: Progress
) -> Course:
    """Compare each step with the last readable one before it. Only those two are ever open."""
    course = Course([], {})
    before: Checkpoint | None = None
    for number, step in enumerate(steps, 1):
        action = f"Step {step.step} ({number} of {len(steps)})"
        try:
            checkpoint = relume.open(step.path, trust=trust)
            measures = _measure(checkpoint, before, selection, action, progress)
        except (relume.Error, FileNotFoundError) as error:
            if not was_pruned(step, error):
                course.unreadable[step.step] = str(error).splitlines()[0]
            continue
        if not by_leaf:
            measures = replace(measures, leaves={})
        course.steps.append(MeasuredStep(step.step, step.path, step.metrics, measures))
        if before:
            before.close()
        before = checkpoint
    if before:
        before.close()
    return course


def _measure(
    checkpoint: Checkpoint,
    before: Checkpoint | None,
    selection: Selection,
    action: str,
    progress: Progress,
) -> Measures:
    record = checkpoint.record
    try:
        with progress(action, bytes_to_measure(record, selection)) as advance:
            return measure(record, before.record if before else None, selection, advance)
    except (relume.Error, FileNotFoundError) as error:
        if before and isinstance(error, relume.NotFoundError | FileNotFoundError):
            # It may be the step before that was pruned.
            return _measure(checkpoint, None, selection, action, progress)
        checkpoint.close()
        raise
