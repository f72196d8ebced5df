"""The arrays in an Orbax folder, through TensorStore. It is never given a network driver."""

import errno
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorstore as ts
from numpy.typing import NDArray

from relume import CorruptError
from relume.plugin import Array, Box, Location, run_in_threads
from relume_jax._formats.orbax.ocdbt import LooseValues, PackedValues
from relume_jax._formats.orbax.remote import RemoteArray

_CHUNK_BYTES = 16 << 20
_BATCH_BYTES = 64 << 20
_OPENED_AT_ONCE = 8
_OS_ERROR = re.compile(r"os_error_code='(\d+)'")
_SIGNS_OF_DAMAGE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)
"""The system's errors that mean a file is not where it was saved, and not that storage failed."""
_USED_BITS = {"bool": 0b1, "int2": 0b11, "int4": 0b1111, "float4_e2m1fn": 0b1111}
"""The types that are narrower than their byte, whose spare bits TensorStore may change."""


class DiskArray:
    """An array that TensorStore reads by itself."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self.shape, self.dtype = tuple(array.shape), array.dtype.numpy_dtype

    @property
    def chunk(self) -> Sequence[int]:
        return tuple(self._array.chunk_layout.read_chunk.shape)

    def read(self, box: Box) -> NDArray[Any]:
        values: NDArray[Any] = self._array[box.slices()].read().result()
        return values


ZarrArray = DiskArray | RemoteArray


class Store:
    """The arrays of one folder, by their dotted names. It owns the cache of the index."""

    def __init__(self, folder: Location, *, ocdbt: bool = True, zarr3: bool = False) -> None:
        self.folder, self._zarr3 = str(folder), zarr3
        self._remote: LooseValues | PackedValues | None = None
        if folder.fs:
            self._remote = PackedValues(folder) if ocdbt else LooseValues(folder)
            return
        files = {"driver": "file", "path": os.path.join(os.path.realpath(folder.path), "")}
        packed = {"driver": "ocdbt", "base": files, "cache_pool": "cache_pool#index"}
        self._kvstore: dict[str, Any] = {**packed} if ocdbt else {**files}
        self._driver = "zarr3" if zarr3 else "zarr"
        # What is written is synced as a whole before it is published.
        self._context = ts.Context(
            {"cache_pool#index": {"total_bytes_limit": 32 << 20}, "file_io_sync": False}
        )

    def start_opening(self, name: str, spec: dict[str, Any], **options: Any) -> Any:
        """Give the future of an array on a disk."""
        kvstore = self._kvstore | {"path": f"{self._kvstore.get('path', '')}{name}/"}
        spec = {"driver": self._driver, "kvstore": kvstore, "recheck_cached_data": False} | spec
        return ts.open(spec | {"recheck_cached_metadata": False}, context=self._context, **options)

    def open(self, names: Sequence[str], spec: dict[str, Any]) -> dict[str, ZarrArray]:
        """Open arrays side by side."""
        arrays: dict[str, ZarrArray] = {}
        if (values := self._remote) is not None:

            def fetch(name: str) -> None:
                with self.reading(name):
                    arrays[name] = RemoteArray(values, name, spec, self._zarr3)

            run_in_threads(fetch, names, _OPENED_AT_ONCE)
            return arrays
        futures = {}
        for name in names:
            with self.reading(name):
                futures[name] = self.start_opening(name, spec, read=True)
        for name, future in futures.items():
            with self.reading(name):
                arrays[name] = DiskArray(future.result())
        return arrays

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
        array = self.open([name], {"fill_missing_data_reads": False})[name]
        with self.reading(name):
            as_values = (shape, _native(dtype))
            as_bytes = ((*shape, dtype.itemsize), np.uint8)
            if (array.shape, array.dtype) not in (as_values, as_bytes):
                raise ValueError("its shape or dtype has changed")
            values = array.read(Box.whole(array.shape))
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
        self._store, self._batch = Store(Location(folder)), ts.Transaction(atomic=True)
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
