"""Converting values to another dtype. It may round them, and never loses one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume._data.errors import ContractError


def cast(values: NDArray[Any], dtype: np.dtype[Any], path: str) -> NDArray[Any]:
    """Give the values in another dtype, or raise `ContractError` for one that it cannot hold.

    No integer wraps around, and no number becomes an infinity or a NaN. `path` names the values
    in the message.
    """
    if not values.size or np.can_cast(values.dtype, dtype, "equiv"):
        return values.astype(dtype, copy=False)
    if "int" in dtype.name:
        _refuse_out_of_range(values, dtype, path)
    # ml_dtypes converts some of its small types only by way of a standard one.
    is_small = values.dtype.itemsize < 4 and values.dtype.kind not in "biu"
    wide = values.astype(np.float32) if is_small else values
    with np.errstate(all="ignore"):
        result = wide.astype(dtype, copy=False)
        if "float" in dtype.name or "complex" in dtype.name:
            _refuse_overflow(wide, result, path)
    return result


def holds_every_value(dtype: np.dtype[Any], of: np.dtype[Any]) -> bool:
    """Say whether a cast can never be refused. NumPy's word is good only for its own dtypes."""
    return dtype.kind in "biufc" and dtype.type.__module__ == "numpy" and np.can_cast(of, dtype)


def _refuse_out_of_range(values: NDArray[Any], dtype: np.dtype[Any], path: str) -> None:
    import ml_dtypes

    limits = ml_dtypes.iinfo(dtype.newbyteorder("="))  # type: ignore[no-untyped-call]
    exact = values if values.dtype.kind in "biu" else values.astype(np.float64)
    # A fraction is cut off, so anything short of the next integer fits. A NaN fails each test.
    if not limits.min - 1 < exact.min().item() <= exact.max().item() < limits.max + 1:
        raise ContractError(
            f"{path}: its {values.dtype} values do not fit {dtype}; give the target a wider dtype"
        )


def _refuse_overflow(values: NDArray[Any], result: NDArray[Any], path: str) -> None:
    import ml_dtypes

    dtype = result.dtype
    if values.dtype.kind in "fc" and dtype.kind in "fc" and np.can_cast(values.dtype, dtype):
        return
    limits = ml_dtypes.finfo(dtype.newbyteorder("="))  # type: ignore[no-untyped-call]
    # The least is not always negative: float8_e8m0fnu has neither a sign nor a zero.
    least, limit = float(limits.min), float(limits.max)
    if values.dtype.kind != "c" and least <= float(values.min()) <= float(values.max()) <= limit:
        return
    # Some small dtypes have neither an infinity nor a NaN, and clip instead.
    clips = np.isfinite(np.array(np.inf).astype(dtype))
    lost = np.isfinite(values) & (np.abs(values) > limit if clips else ~np.isfinite(result))
    # A mask of -inf must not become NaN in a dtype that has no infinity.
    lost |= (np.isinf(values) & ~np.isinf(result)) | (np.isnan(values) & ~np.isnan(result))
    if lost.any():
        raise ContractError(
            f"{path} holds {values[lost].flat[0]:.4g}, which {dtype} cannot hold; use a wider dtype"
        )
