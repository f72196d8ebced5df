"""Data that is not numeric, stored as a leaf of bytes so that it stays out of the manifest.

That is each array of records, and each large `bytes` or array of text or dates. The leaf's last
axis is the bytes of one element, and its `variant` says what to make of them.
"""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from relume._data.dtypes import dtype_named, name_of

PACKED_FROM = 1 << 20
"""The size in bytes from which any value is packed."""

_PREFIX = "packed:"
_STRINGS = {"bytes": bytes, "bytearray": bytearray}


def is_records(value: object) -> bool:
    if not isinstance(value, np.ndarray) or hasattr(value, "mask"):
        return False
    return bool(value.dtype.names) and not value.dtype.hasobject and value.itemsize > 0


def needs_packing(value: Any) -> bool:
    if type(value) in (bytes, bytearray):
        return len(value) >= PACKED_FROM
    if type(value) is np.ndarray and value.dtype.kind in "SUMmV" and not name_of(value.dtype):
        return is_records(value) or (value.nbytes >= PACKED_FROM and not value.dtype.hasobject)
    return is_records(value)


def variant_of(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return _PREFIX + msgspec.json.encode(_dtype_form(value.dtype)).decode()
    return _PREFIX + type(value).__name__


def is_packed(variant: str) -> bool:
    return variant.startswith(_PREFIX)


def packed_dtype(variant: str) -> np.dtype[Any] | None:
    """Give the dtype of a packed array, or None for a string of bytes."""
    form = variant.removeprefix(_PREFIX)
    return None if form in _STRINGS else _dtype_from(msgspec.json.decode(form))


def require_sound(variant: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    """Raise a built-in error unless a leaf can be unpacked."""
    element = packed_dtype(variant)
    if element is None:
        fits = len(shape) == 1
    else:
        is_element = element.itemsize > 0 and not element.hasobject and not element.subdtype
        fits = is_element and shape[-1:] == (element.itemsize,)
    if not fits or dtype != np.uint8:
        raise ValueError("a packed leaf does not fit its variant")


def as_bytes(value: Any) -> NDArray[np.uint8]:
    """Give a view of a value's bytes."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)[..., np.newaxis].view(np.uint8)
    return np.frombuffer(value, np.uint8)


def unpack(variant: str, data: NDArray[Any]) -> Any:
    """Give the value that a leaf's data stands for. For most leaves, that is the data itself."""
    if not is_packed(variant):
        return data
    if (dtype := packed_dtype(variant)) is None:
        return _STRINGS[variant.removeprefix(_PREFIX)](np.ascontiguousarray(data).data)
    return np.ascontiguousarray(data).view(dtype).reshape(data.shape[:-1])


def _dtype_form(dtype: np.dtype[Any]) -> object:
    """NumPy's own `descr` has no form for ml_dtypes' types, or for fields out of order."""
    if dtype.subdtype:
        return [_dtype_form(dtype.subdtype[0]), dtype.shape]
    if dtype.names is None or dtype.fields is None:
        return name_of(dtype) or dtype.str
    fields = [dtype.fields[name] for name in dtype.names]
    return {
        "names": dtype.names,
        "formats": [_dtype_form(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "titles": [field[2] if len(field) == 3 else None for field in fields],
        "itemsize": dtype.itemsize,
    }


def _dtype_from(form: Any) -> np.dtype[Any]:
    if isinstance(form, str):
        return dtype_named(form) if form.isidentifier() else np.dtype(form)
    if isinstance(form, list):
        return np.dtype((_dtype_from(form[0]), tuple(form[1])))
    dtype: np.dtype[Any] = np.dtype(form | {"formats": [*map(_dtype_from, form["formats"])]})
    return dtype
