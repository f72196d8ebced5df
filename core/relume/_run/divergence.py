"""Metrics that stop being finite. The user is told, and the last step before them is spared."""

from collections.abc import Iterable
from math import isfinite

from relume._data.warn import warn
from relume._run.folder import Notes, Step


def diverged(notes: Notes) -> set[str]:
    """Name the metrics whose latest value, as of one step, is not finite."""
    return {*notes.diverged, *(name for name, x in notes.metrics.items() if not _is_finite(x))}


def last_finite(steps: Iterable[Step], metrics: set[str]) -> int | None:
    """Give the last step that has some of these metrics, and only finite values for them.

    A metric that was never finite is no sign of divergence, and would hide those that are.
    """
    steps = list(steps)
    finite = {name for step in steps for name, x in step.metrics.items() if _is_finite(x)}
    telling = metrics & finite
    sound = [
        s.step for s in steps if telling & s.metrics.keys() and not telling & diverged(s._notes)
    ]
    return max(sound, default=None)


def warn_of_divergence(step: int, notes: Notes, known: set[str]) -> None:
    """Name this step's metrics that are not finite, apart from the `known` ones."""
    if names := sorted((diverged(notes) - known) & notes.metrics.keys()):
        values = ", ".join(f"{name!r} is {notes.metrics[name]}" for name in names)
        warn(
            f"at step {step}, {values}, so training may have diverged. The last step with "
            "finite metrics will not be pruned, and run.rewind goes back to it",
            UserWarning,
        )


def _is_finite(value: int | float) -> bool:
    return isinstance(value, int) or isfinite(value)
