"""The rules that say which checkpoints a run keeps."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import isnan
from numbers import Integral
from typing import Literal

from relume._run.folder import Step

Mode = Literal["min", "max"]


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
        require_count("keep_last", self.last)
        require_count("keep_every", self.every)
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


def require_count(option: str, value: object) -> None:
    if value is not None and not _is_positive(value):
        raise ValueError(f"{option} must be None or an integer above 0, not {value!r}")


def _is_positive(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0
