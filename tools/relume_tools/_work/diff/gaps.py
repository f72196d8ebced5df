"""How far apart two arrays are, exactly, whatever their dtypes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume_tools._state.arrays import is_floating

_ELEMENTS_AT_ONCE = 1 << 20
_EXACT_IN_FLOAT64 = 2.0**53
"""From here on, not every integer is a float64."""


@dataclass
class Gaps:
    """The count of elements that differ, and the largest gaps, over all that `add` was given.

    The relative gap is over the larger magnitude. NaN equals NaN, and is infinitely far from all
    else, as an infinity is. With no tolerance at all, the two zeros differ.
    """

    atol: float | None
    rtol: float | None
    differing: int = 0
    largest: tuple[float, float] = (0, 0)
    """The largest absolute and relative gap, those within the tolerance included."""

    def add(self, a: NDArray[Any], b: NDArray[Any]) -> None:
        a, b = a.reshape(-1), b.reshape(-1)
        for start in range(0, a.size, _ELEMENTS_AT_ONCE):
            x, y = a[start : start + _ELEMENTS_AT_ONCE], b[start : start + _ELEMENTS_AT_ONCE]
            if x.dtype != y.dtype or x.tobytes() != y.tobytes():
                with np.errstate(all="ignore"):
                    self._add(x, y)

    def _add(self, a: NDArray[Any], b: NDArray[Any]) -> None:
        x, y = _widen(a), _widen(b)
        unequal, gap = _compare_parts(x.real, y.real)
        if "c" in (x.dtype.kind, y.dtype.kind):
            unequal_imag, gap_imag = _compare_parts(x.imag, y.imag)
            unequal, gap = unequal | unequal_imag, np.hypot(gap, gap_imag)
        if _may_be_rounded(a, x) or _may_be_rounded(b, y):
            suspect = np.isfinite(gap) & (np.maximum(np.abs(x), np.abs(y)) >= _EXACT_IN_FLOAT64)
            gap[suspect] = _exact_gaps(a[suspect], b[suspect])
            unequal |= gap > 0
        scale = np.nan_to_num(np.fmax(np.abs(x), np.abs(y)))
        relative = np.where(np.isfinite(gap), gap / np.where(scale > 0, scale, 1), np.inf)
        has_tolerance = self.atol is not None or self.rtol is not None
        is_boolean = "b" in (a.dtype.kind, b.dtype.kind)
        if has_tolerance and not is_boolean:
            unequal = np.isinf(gap) | (gap > (self.atol or 0) + (self.rtol or 0) * scale)
        self.differing += int(unequal.sum())
        self.largest = larger_gaps(self.largest, (float(gap.max()), float(relative.max())))


def larger_gaps(a: tuple[float, float], b: tuple[float, float]) -> tuple[float, float]:
    """Give the larger absolute gap and the larger relative gap."""
    return max(a[0], b[0]), max(a[1], b[1])


def _widen(values: NDArray[Any]) -> NDArray[Any]:
    if values.dtype.kind == "c" or "complex" in values.dtype.name:
        return values.astype(np.clongdouble if values.itemsize > 16 else np.complex128)
    is_long = is_floating(values.dtype) and values.itemsize > 8
    return values.astype(np.longdouble if is_long else np.float64)


def _compare_parts(x: NDArray[Any], y: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Give, for two real arrays, where they differ and by how much."""
    both_nan = np.isnan(x) & np.isnan(y)
    equal = (x == y) | both_nan
    gap = np.where(equal, 0, np.abs(x - y))
    gap[np.isnan(gap)] = np.inf
    return ~equal | ((np.signbit(x) != np.signbit(y)) & ~both_nan), gap


def _may_be_rounded(values: NDArray[Any], wide: NDArray[Any]) -> bool:
    return values.dtype.kind in "iuO" and bool((np.abs(wide) >= _EXACT_IN_FLOAT64).any())


def _exact_gaps(a: NDArray[Any], b: NDArray[Any]) -> Any:
    if a.dtype.kind == b.dtype.kind and a.dtype.kind != "O":
        # The difference always fits in 64 unsigned bits, so wrapping around gives it exactly.
        return np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)
    pairs = zip(a.tolist(), b.tolist(), strict=True)
    return [abs(complex(int(x.real) - int(y.real), x.imag - y.imag)) for x, y in pairs]
