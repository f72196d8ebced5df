"""The datasets of an HDF5 file, in which Keras keeps its weights."""

import errno
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import h5py
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from relume import CorruptError
from relume.plugin import Array, Box, Keys, Location, Unreadable
from relume_tf._errors import printable
from relume_tf._names import keys_of

_BEST_COMPRESSION = 1100
"""Deflate shrinks data by less than this factor."""
_MAX_UNSTORED = 256 << 20
"""How many bytes a file's datasets may have beyond their data, as where they were never written."""
_LEAST_SLAB, _LARGEST_SLAB = 256 << 10, 16 << 20
_READ_FAILURES = (
    OSError,
    RuntimeError,
    ValueError,
    TypeError,
    LookupError,
    EOFError,
    OverflowError,
    zipfile.BadZipFile,
    zlib.error,
)


@contextmanager
def reading(where: object) -> Iterator[None]:
    try:
        yield
    except _READ_FAILURES as error:
        # HDF5 reports damage as an OSError with no number, or seeks to an impossible place.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        cause = printable(str(error)[:200])
        raise CorruptError(f"{where} is damaged: {cause}; use another copy") from error


class _Dataset(Array):
    """An array in an open HDF5 file. Its values are read on demand."""

    def __init__(self, node: Any, dtype: np.dtype[Any], where: str) -> None:
        super().__init__(node.shape, dtype)
        self._node, self._where = node, where

    def get(self, box: Box) -> NDArray[Any]:
        with reading(self._where):
            return np.asarray(self._node[box.slices()]).view(self.dtype)

    def fill(self, box: Box, out: NDArray[Any]) -> None:
        """Read a box into `out`, which may have any strides, with no copy of all of it."""
        most = min(max(self._node.nbytes // 16, _LEAST_SLAB), _LARGEST_SLAB) // self.dtype.itemsize
        # HDF5 would decode a chunk again for each smaller part of it.
        for slab in box.split(max(most, _elements_in_a_row_of_chunks(self._node))):
            out[slab.slices(box)] = self.get(slab)


def _elements_in_a_row_of_chunks(node: Any) -> int:
    return prod((node.chunks[0], *node.shape[1:])) if node.chunks else 0


def list_datasets(file: Any, location: Location) -> list[tuple[Keys, object]]:
    """Give each dataset by its path. What was never written has the fill value, as in h5py."""
    values: list[tuple[Keys, object]] = []
    room = _MAX_UNSTORED

    def value_of(node: Any, where: str) -> object:
        nonlocal room
        try:
            dtype = _dtype_of(node)
        except TypeError:
            reason = "has a type that NumPy lacks; leave it out"
            return Unreadable(node.shape, np.dtype(np.uint8), reason)
        if obstacle := _obstacle(node, room):
            listed = dtype if _is_numeric(dtype) else np.dtype(np.uint8)
            return Unreadable(node.shape, listed, obstacle)
        room -= _unstored_bytes(node)
        if _is_numeric(dtype):
            return _Dataset(node, dtype, where)
        if dtype.hasobject or dtype.kind == "S":
            return np.array(node[()], object).tolist()
        return node[...]

    def add(name: str | bytes, node: Any) -> None:
        text = name if isinstance(name, str) else name.decode(errors="backslashreplace")
        if isinstance(node, h5py.Dataset) and node.shape is not None:
            values.append((keys_of(text), value_of(node, f"{location}, at {text!a},")))

    # It follows no link to another file.
    file.visititems(add)
    return values


def _dtype_of(node: Any) -> np.dtype[Any]:
    is_bfloat16 = str(node.attrs.get("dtype")) == "bfloat16"
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16) if is_bfloat16 else node.dtype
    return dtype


def _is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" or dtype == ml_dtypes.bfloat16


def _obstacle(node: Any, room: int) -> str | None:
    """Say why a dataset is not read, if it is not."""
    if node.external or node.is_virtual:
        return "has its values in another file, which is not read; copy them in with h5py"
    options = node.id.get_create_plist()
    for code, *_ in map(options.get_filter, range(options.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            return (
                f"is encoded by the HDF5 filter {code}; first import what offers it, such as "
                "hdf5plugin"
            )
    if (unstored := _unstored_bytes(node)) > room:
        return (
            f"has {unstored:,} bytes that were never written, which takes the file over the limit "
            f"of {_MAX_UNSTORED >> 20} MiB; leave it out, or read it with h5py"
        )
    return None


def _unstored_bytes(node: Any) -> int:
    stored: int = node.id.get_storage_size()
    if node.chunks:
        return max(0, int(node.nbytes) - stored * _BEST_COMPRESSION)
    if 0 < stored < node.nbytes:
        raise ValueError(f"{node.name} is larger than its data")
    return 0 if stored else int(node.nbytes)
