"""The arrays in an Orbax folder, through TensorStore. Only its local file driver is ever named."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorstore as ts
from numpy.typing import NDArray

from relume import CorruptError
from relume.plugin import Array, Box

_CHUNK_BYTES = 16 << 20
_BATCH_BYTES = 64 << 20
_OS_ERROR = re.compile(r"os_error_code='(\d+)'")
_SIGNS_OF_DAMAGE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)
"""The system's errors that mean a file is not where it was saved, and not that storage failed."""
_USED_BITS = {"bool": 0b1, "int2": 0b11, "int4": 0b1111, "float4_e2m1fn": 0b1111}
"""The types that are narrower than their byte, whose spare bits TensorStore may change."""


class Store:
    """The arrays of one folder, by their dotted names. It owns TensorStore's cache of the index."""

    def __init__(self, folder: str, *, ocdbt: bool = True, zarr3: bool = False) -> None:
        self.folder = folder
        files = {"driver": "file", "path": os.path.join(os.path.realpath(folder), "")}
        packed = {"driver": "ocdbt", "base": files, "cache_pool": "cache_pool#index"}
        self._kvstore: dict[str, Any] = {**packed} if ocdbt else {**files}
        self._driver = "zarr3" if zarr3 else "zarr"
        # What is written is synced as a whole before it is published.
        self._context = ts.Context(
            {"cache_pool#index": {"total_bytes_limit": 32 << 20}, "file_io_sync": False}
        )

    def start_opening(self, name: str, spec: dict[str, Any], **options: Any) -> Any:
        """Give the future of an array."""
        kvstore = self._kvstore | {"path": f"{self._kvstore.get('path', '')}{name}/"}
        spec = {"driver": self._driver, "kvstore": kvstore, "recheck_cached_data": False} | spec
        return ts.open(spec | {"recheck_cached_metadata": False}, context=self._context, **options)

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Turn a failure to read into an `OSError`, or into a `CorruptError` if it is damage."""
        try:
            yield
        except (ValueError, IndexError) as error:
            _raise_storage_failure(error, self.folder, unless=_SIGNS_OF_DAMAGE)
            raise CorruptError(
                f"{self.folder} is damaged: the data of {name!a} cannot be read "
                f"({_cause(error)!a}); use another copy"
            ) from error

    def read(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Read what `Writer` wrote."""
        with self.reading(name):
            array = self.start_opening(name, {"fill_missing_data_reads": False}).result()
            as_values = (shape, _native(dtype))
            as_bytes = ((*shape, dtype.itemsize), np.uint8)
            if (array.shape, array.dtype.numpy_dtype) not in (as_values, as_bytes):
                raise ValueError("its shape or dtype has changed")
            values: NDArray[Any] = array.read().result()
        if values.shape != shape:
            return values.view(dtype).reshape(shape)
        if dtype.name in _USED_BITS:
            values.view(np.uint8)[...] &= _USED_BITS[dtype.name]
        return values.astype(dtype, copy=False)


class Writer:
    """Writes arrays a chunk at a time, and commits them in batches of a bounded size.

    It owns the open batch. The last batch is stored only when its user calls `commit`.
    """

    def __init__(self, folder: str) -> None:
        self._store, self._batch = Store(folder), ts.Transaction(atomic=True)
        self._pending: list[Any] = []
        self._bytes = 0

    def write(self, name: str, source: Array) -> None:
        shape, dtype = source.shape, _native(source.dtype)
        as_bytes = not _is_storable(source)
        if as_bytes:
            shape, dtype = (*shape, dtype.itemsize), np.dtype(np.uint8)
        chunk = _chunk_shape(shape, dtype.itemsize)
        spec = {"metadata": {"compressor": None}, "store_data_equal_to_fill_value": True}
        schema = ts.Schema(shape=shape, dtype=dtype, chunk_layout=ts.ChunkLayout(chunk_shape=chunk))
        with self._writing():
            array = self._store.start_opening(
                name, spec, create=True, schema=schema, transaction=self._batch
            ).result()
        for boxes in _by_chunk(source):
            for box in boxes:
                values = source.get(box)
                if as_bytes:
                    values = np.ascontiguousarray(values).reshape(*box.shape, 1).view(np.uint8)
                with self._writing():
                    self._pending.append(
                        array[box.slices()].write(values.astype(dtype, copy=False))
                    )
                self._bytes += values.nbytes
            # A commit in the middle of a chunk would have it written twice.
            if self._bytes >= _BATCH_BYTES:
                self.commit()
                array = array.with_transaction(self._batch)

    def commit(self) -> None:
        with self._writing():
            for write in self._pending:
                write.result()
            self._batch.commit_sync()
        self._batch, self._pending, self._bytes = ts.Transaction(atomic=True), [], 0

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            _raise_storage_failure(error, self._store.folder)
            raise OSError(errno.EIO, f"TensorStore failed to write: {_cause(error)}") from error


def _native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder()


def _by_chunk(source: Array) -> Iterator[list[Box]]:
    """Give, for each chunk, the parts of the source's shards that are in it."""
    for chunk in Box.whole(source.shape).split(_CHUNK_BYTES // source.dtype.itemsize):
        yield [box for held in source.boxes if (box := held.intersect(chunk))]


def _is_storable(source: Array) -> bool:
    """Say whether TensorStore keeps every bit. If not, it gets the bytes, on one more axis."""
    name = source.dtype.name
    if name not in _USED_BITS:
        return hasattr(ts, name)
    parts = (source.get(box).view(np.uint8) for boxes in _by_chunk(source) for box in boxes)
    return all(part.max() <= _USED_BITS[name] for part in parts)


def _chunk_shape(shape: tuple[int, ...], itemsize: int) -> list[int]:
    """Give the largest chunk that fits in `_CHUNK_BYTES`, filling the last axes first."""
    room, chunk = _CHUNK_BYTES // itemsize, []
    for size in reversed(shape):
        chunk.append(max(1, min(size, room)))
        room //= chunk[-1]
    return chunk[::-1]


def _raise_storage_failure(error: Exception, folder: str, unless: tuple[int, ...] = ()) -> None:
    """TensorStore reports all failures as a ValueError, with the system's error in its text."""
    found = _OS_ERROR.search(str(error))
    if found is None:
        return
    code = int(found[1])
    if code not in unless:
        raise OSError(code, os.strerror(code), folder) from error


def _cause(error: Exception) -> str:
    return re.split(r" \[(?:source locations|tensorstore_spec)", str(error))[0][:500]
