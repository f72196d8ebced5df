"""The numeric dtypes and their names. ml_dtypes can be slow to import, so it waits its turn."""

from functools import lru_cache
from typing import Any

import numpy as np

from relume._data.errors import UnsupportedError

_STANDARD = [dtype for dtype in map(np.dtype, np.sctypeDict.values()) if dtype.kind in "biufc"]
_SWAPPED = [dtype.newbyteorder() for dtype in _STANDARD if dtype.itemsize > 1]
_BY_NAME = {dtype.name: np.dtype(dtype.name) for dtype in _STANDARD}
_BY_NAME |= {dtype.str: dtype for dtype in _SWAPPED}


@lru_cache(256)
def name_of(dtype: np.dtype[Any]) -> str | None:
    """Give a dtype's name in a manifest, or None if it is not numeric."""
    if dtype.type.__module__ == "ml_dtypes":
        return dtype.name if dtype.isnative else None
    if dtype.kind not in "biufc":
        return None
    return dtype.name if dtype.isnative else dtype.str


def dtype_named(name: str) -> np.dtype[Any]:
    if name not in _BY_NAME:
        import ml_dtypes

        kind = vars(ml_dtypes).get(name)
        if not isinstance(kind, type) or not issubclass(kind, np.generic):
            raise UnsupportedError(f"the dtype {name[:40]!a} is unknown here; upgrade ml_dtypes")
        _BY_NAME[name] = np.dtype(kind)
    return _BY_NAME[name]
