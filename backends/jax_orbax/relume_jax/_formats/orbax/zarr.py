"""The arrays in an Orbax folder, through TensorStore. It is never given a network driver."""

import errno
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts
from numpy.typing import NDArray

from relume import CorruptError
from relume.plugin import Array, Box, Leaf, Location, run_in_threads
from relume_jax._formats.orbax.array_files import ArrayFiles
from relume_jax._formats.orbax.chunks import StoredArray
from relume_jax._formats.orbax.decoded import Slabs, UnfinishedChunks
from relume_jax._formats.orbax.grid import USED_BITS, Grid, chunks_touched
from relume_jax._formats.orbax.ocdbt import LooseValues, PackedValues, Values
from relume_jax._formats.orbax.remote import BYTES_AT_ONCE, RemoteArray
from relume_jax._formats.orbax.streamed import streaming

_LEAST_PART, _CHUNK_BYTES = 1 << 20, 16 << 20
_BATCH_BYTES = 64 << 20
_OPENED_AT_ONCE = 8
_OS_ERROR = re.compile(r"os_error_code='(\d+)'")
_SIGNS_OF_DAMAGE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)
"""The system's errors that mean a file is not where it was saved, and not that storage failed."""
_CRC_ONLY = {"id": "gzip", "level": 0}
"""Zarr 2 has no checksums but those of its compressors."""


class DiskArray:
    """An array that TensorStore reads by itself."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self.shape, self.dtype = tuple(array.shape), array.dtype.numpy_dtype

    @property
    def chunk(self) -> Sequence[int]:
        return tuple(self._array.chunk_layout.read_chunk.shape or ())

    def read(self, box: Box) -> NDArray[Any]:
        values: NDArray[Any] = self._array[box.slices()].read().result()
        return values


ZarrArray = DiskArray | RemoteArray


class Store:
    """The arrays of one folder, by their dotted names. It caches the index, and some chunks."""

    def __init__(self, folder: Location, *, ocdbt: bool = True, zarr3: bool = False) -> None:
        self.folder, self._zarr3 = str(folder), zarr3
        self._unfinished = UnfinishedChunks()
        self._values: Values = PackedValues(folder) if ocdbt else LooseValues(folder)
        self._is_remote = bool(folder.fs)
        if self._is_remote:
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
        if self._is_remote:

            def fetch(name: str) -> None:
                with self.reading(name):
                    arrays[name] = RemoteArray(self._values, name, spec, self._zarr3)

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

    def as_saved(self, name: str, array: ZarrArray) -> StoredArray:
        """Give an opened array with the shape and dtype that it has in the folder."""
        decode = self._decoder(name, array, streams=self._chunks_at_once(array) == 1)
        return self._by_chunks(name, array, array.shape, array.dtype, decode)

    def as_leaf(self, name: str, leaf: Leaf) -> StoredArray:
        """Open what `Writer` wrote for a leaf."""
        shape, dtype = leaf.shape, leaf.dtype
        array = self.open([name], {"fill_missing_data_reads": False})[name]
        # A stream needs the index of all the job's chunks. Only a leaf in few shards is worth it.
        is_large = _chunk_bytes(array) > self._bytes_at_once(array)
        decode = self._decoder(name, array, streams=is_large)

        def decode_bytes(box: Box) -> Slabs:
            for slab, data in decode(Box((*box.offset, 0), (*box.shape, dtype.itemsize))):
                part = Box(slab.offset[:-1], slab.shape[:-1])
                yield part, data.view(dtype).reshape(part.shape)

        def decode_values(box: Box) -> Slabs:
            for slab, values in decode(box):
                if dtype.name in USED_BITS:
                    values.view(np.uint8)[...] &= USED_BITS[dtype.name]
                yield slab, values.astype(dtype, copy=False)

        if (array.shape, array.dtype) == ((*shape, dtype.itemsize), np.uint8):
            return self._by_chunks(name, array, shape, dtype, decode_bytes)
        with self.reading(name):
            if (array.shape, array.dtype) != (shape, _native(dtype)):
                raise ValueError("its shape or dtype has changed")
        return self._by_chunks(name, array, shape, dtype, decode_values)

    def forget_chunks(self) -> None:
        """Free the chunks that were decoded, so that the next read goes to the files."""
        self._unfinished.clear()

    def _decoder(self, name: str, array: ZarrArray, *, streams: bool) -> Callable[[Box], Slabs]:
        def whole(box: Box) -> Slabs:
            yield box, array.read(box)

        if not streams:
            return whole
        get_files = partial(self._files_of, name, array)
        return streaming(whole, get_files, tuple(array.chunk), array.dtype)

    def _files_of(self, name: str, array: ZarrArray) -> ArrayFiles:
        if isinstance(array, RemoteArray):
            return array.files
        return ArrayFiles(self._values, name, self._zarr3)

    def _bytes_at_once(self, array: ZarrArray) -> int:
        # A store is quick only with many requests under way.
        if self._is_remote:
            return BYTES_AT_ONCE
        return _small_part(prod(array.shape) * array.dtype.itemsize)

    def _chunks_at_once(self, array: ZarrArray) -> int:
        return max(1, self._bytes_at_once(array) // _chunk_bytes(array))

    def _by_chunks(
        self,
        name: str,
        array: ZarrArray,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        decode: Callable[[Box], Slabs],
    ) -> StoredArray:
        def decode_or_explain(box: Box) -> Slabs:
            with self.reading(name):
                yield from decode(box)

        return StoredArray(
            name,
            shape,
            dtype,
            chunk=array.chunk[: len(shape)],
            chunks_at_once=self._chunks_at_once(array),
            decode=decode_or_explain,
            room=2 * self._bytes_at_once(array),
            unfinished=self._unfinished,
        )


class Writer:
    """Writes arrays a chunk at a time, and commits them in batches of a bounded size.

    It owns the open batch. The last batch is stored only when its user calls `commit`.
    """

    def __init__(self, folder: str, *, with_crcs: bool) -> None:
        self._store, self._batch = Store(Location(folder)), ts.Transaction(atomic=True)
        self._compressor = _CRC_ONLY if with_crcs else None
        self._pending: list[Any] = []
        self._bytes = 0

    def write(self, name: str, source: Array, boxes: Sequence[Box], grid: Grid) -> None:
        """Create an array, and write these boxes of it, which must make up whole chunks."""
        width, most = source.dtype.itemsize, _CHUNK_BYTES
        # Between the borders of shards, a smaller chunk that fits may be very much smaller.
        if not any(grid.periods):
            most = min(most, _small_part(prod(source.shape) * width))
        chunk = grid.chunk_shape(source.shape, most // width)
        by_chunk: dict[tuple[int, ...], list[Box]] = {}
        for box in boxes:
            for position, part in chunks_touched(box, chunk) if box.size else ():
                by_chunk.setdefault(position, []).append(part)
        shape, dtype = source.shape, _native(source.dtype)
        if grid.as_bytes:
            shape, chunk = (*shape, dtype.itemsize), [*chunk, dtype.itemsize]
            dtype = np.dtype(np.uint8)
        array = self._create(name, shape, dtype, chunk)
        for parts in by_chunk.values():
            for box in parts:
                values = source.get(box)
                if grid.as_bytes:
                    values = np.ascontiguousarray(values).reshape(*box.shape, 1).view(np.uint8)
                with _writing(self._store.folder):
                    self._pending.append(
                        array[box.slices()].write(values.astype(dtype, copy=False))
                    )
                self._bytes += values.nbytes
            # A commit in the middle of a chunk would have it written twice.
            if self._bytes >= _BATCH_BYTES:
                self.commit()
                array = array.with_transaction(self._batch)

    def _create(self, name: str, shape: tuple[int, ...], dtype: Any, chunk: list[int]) -> Any:
        metadata = {"compressor": self._compressor}
        spec = {"metadata": metadata, "store_data_equal_to_fill_value": True}
        schema = ts.Schema(shape=shape, dtype=dtype, chunk_layout=ts.ChunkLayout(chunk_shape=chunk))
        with _writing(self._store.folder):
            return self._store.start_opening(
                name, spec, create=True, schema=schema, transaction=self._batch
            ).result()

    def commit(self) -> None:
        with _writing(self._store.folder):
            for write in self._pending:
                write.result()
            self._batch.commit_sync()
        self._batch, self._pending, self._bytes = ts.Transaction(atomic=True), [], 0


def join_stores(folder: Path, parts: Sequence[tuple[str, str, str]]) -> None:
    """Give a folder an index that points into the stores of its sub-folders, and copy no chunk.

    Each part is a sub-folder, the prefix of the names to take, and the prefix that replaces it.
    """
    context, batch = ts.Context({"file_io_sync": False}), ts.Transaction(atomic=True)

    def open_store(place: Path, prefix: str, **options: str) -> Any:
        files = {"driver": "file", "path": os.path.join(os.path.realpath(place), "")}
        store = ts.KvStore.open({"driver": "ocdbt", "base": files, **options}, context=context)
        opened = store.result()
        opened.path = prefix
        return opened

    # A manager would take the usual folder of the index for an item.
    kinds = ("value", "btree_node", "version_tree_node")
    no_folder = {f"{kind}_data_prefix": "ocdbt.index_" for kind in kinds}
    with _writing(str(folder)):
        for name, old_prefix, new_prefix in parts:
            joined = open_store(folder, new_prefix, **no_folder).with_transaction(batch)
            open_store(folder / name, old_prefix).experimental_copy_range_to(joined).result()
        batch.commit_sync()


@contextmanager
def _writing(folder: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        _raise_storage_failure(error, folder)
        raise OSError(errno.EIO, f"TensorStore failed to write: {_cause(error)}") from error


def _chunk_bytes(array: ZarrArray) -> int:
    return int(prod(array.chunk) * array.dtype.itemsize)


def _small_part(nbytes: int) -> int:
    """Give how much of an array can be decoded at once, in less memory than all of it takes."""
    return max(nbytes // 8, _LEAST_PART)


def _native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder()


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
