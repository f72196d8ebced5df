"""The markers that a user puts in a state."""

from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


class RNG:
    """The global generators of Python, NumPy and each framework that is already imported."""

    def __repr__(self) -> str:
        return "RNG()"


@dataclass
class PerRank(Generic[T]):
    """A value that each rank saves and gets back for itself."""

    value: T
