"""The markers that a user puts in a state."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Build:
    """A part of a target that is made during the restore, as `f(state, saved)`, and then loaded.

    `state` is the target as restored so far. `saved` is a lazy `Checkpoint` of this part alone.
    """

    f: Callable[[Any, Any], object]


class RNG:
    """The global generators of Python, NumPy and each framework that is already imported."""

    def __repr__(self) -> str:
        return "RNG()"


@dataclass
class PerRank(Generic[T]):
    """A value that each rank saves and gets back for itself."""

    value: T
