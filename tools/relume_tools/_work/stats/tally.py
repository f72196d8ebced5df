"""Sums up floating-point values a part at a time, in float64 and without overflow."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass
class Tally:
    """The norms and counts of all values added so far. Norms go over the finite ones alone."""

    elements: int = 0
    nan: int = 0
    inf: int = 0
    norm: float = 0.0
    max_abs: float = 0.0
    change: float | None = None
    """The norm of the difference from the step before, or None if nothing was compared."""
    norm_before: float = 0.0
    """The norm, in the step before, of the values that were compared."""

    @property
    def has_norm(self) -> bool:
        return self.elements > self.nan + self.inf

    @property
    def drift(self) -> float | None:
        """The change as a fraction of what was there. Nothing is a fraction of zero."""
        if self.change is None or (self.change and not self.norm_before):
            return None
        return self.change / self.norm_before if self.change else 0.0

    def add(self, values: NDArray[Any], before: NDArray[Any] | None) -> None:
        """Take in widened values, and the same part of the step before if it has one."""
        finite = np.isfinite(values)
        nan = int(np.isnan(values).sum())
        part = Tally(elements=values.size, nan=nan, inf=values.size - int(finite.sum()) - nan)
        part.norm, part.max_abs = _norms(_where(values, finite))
        if before is not None and (both := finite & np.isfinite(before)).any():
            before = _where(before, both)
            with np.errstate(over="ignore"):
                part.change = _norms(_where(values, both) - before)[0]
            part.norm_before = _norms(before)[0]
        self.merge(part)

    def merge(self, other: "Tally") -> None:
        self.elements += other.elements
        self.nan += other.nan
        self.inf += other.inf
        self.norm = math.hypot(self.norm, other.norm)
        self.max_abs = max(self.max_abs, other.max_abs)
        if other.change is not None:
            self.change = math.hypot(self.change or 0, other.change)
            self.norm_before = math.hypot(self.norm_before, other.norm_before)


def _where(values: NDArray[Any], chosen: NDArray[np.bool_]) -> NDArray[Any]:
    return values if chosen.all() else values[chosen]


def _norms(values: NDArray[Any]) -> tuple[float, float]:
    """Give the Euclidean norm and the largest magnitude."""
    magnitudes = np.abs(values).reshape(-1)
    largest = float(magnitudes.max(initial=0))
    if largest in (0, math.inf):
        return largest, largest
    # The squares of a diverging run's values may not fit, even in float64.
    magnitudes /= largest
    return largest * math.sqrt(np.square(magnitudes, out=magnitudes).sum()), largest
