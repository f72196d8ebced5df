"""The markers that a user puts in a state."""

from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


class RNG:
    """Stands in a state for the global random generators, as in `{"rng": relume.RNG()}`.

    It covers those of Python, NumPy and each framework that is already imported. A save stores
    their present state, and a restore sets it. A generator object of your own goes in the state
    itself.
    """

    def __repr__(self) -> str:
        return "RNG()"


@dataclass
class PerRank(Generic[T]):
    """Marks a value that differs by rank, such as a position in that rank's data.

    Each rank saves its own, and gets its own back. For another number of ranks, see `on_resize` of
    `restore`.
    """

    value: T
    """This rank's value."""
