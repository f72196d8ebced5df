"""What must hold before a command removes steps. A job has just saved its newest; this has not."""

from collections.abc import Sequence

import relume
from relume_tools._state.runs import Step, current
from relume_tools._state.sizes import Progress
from relume_tools._state.wording import listed
from relume_tools._work.verify import damage_in


def require_metric(metric: str, history: Sequence[Step], run: str) -> None:
    """A mistyped name would let the best step go."""
    known = sorted({name for step in history for name in step.metrics})
    if metric not in known:
        raise relume.NotFoundError(
            f"no step of {run} has the metric {metric!r}; it has {listed(known) or 'none'}"
        )


def require_sound_successor(history: Sequence[Step], going: list[int], progress: Progress) -> None:
    """Refuse to remove the step that a job would resume from, because the newer are damaged."""
    damage: list[str] = []
    for step in reversed(current(history)):
        if step.step in going and damage:
            raise relume.CorruptError(
                f"nothing was removed, since no step after {step.step} is sound; rewind to it "
                f"first, or keep more steps ({damage[0]})"
            )
        if step.status == "complete" and step.step not in going:
            with relume.open(step.path) as checkpoint:
                if not (found := damage_in(checkpoint, progress=progress)):
                    return
            damage += found
