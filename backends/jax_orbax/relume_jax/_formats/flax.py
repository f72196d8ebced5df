"""The msgpack files of `flax.serialization`, which older releases of Orbax wrote too."""

import mmap
import re
import weakref
from math import prod
from threading import Lock
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from relume import CorruptError, NotFoundError, UnsupportedError
from relume.plugin import Array, Box, Location, Reader, Record, Team, foreign_record

_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4
"""The codes of the msgpack extensions that Flax and Orbax use."""
_CHUNKED = "__msgpack_chunked_array__"
_ELSEWHERE = "//GDAPlaceholder:"
_PLACEHOLDER = "PLACEHOLDER://"
_SIZED_DTYPE = re.compile(r"(str|bytes|void)([0-9]+)")
"""Flax writes a dtype's name. These end in a number of bits, and NumPy cannot read them back."""
_array_parts = msgspec.msgpack.Decoder(tuple[tuple[int, ...], str, memoryview])


class _Extent(NamedTuple):
    """A run of bytes in the file."""

    offset: int
    size: int


class FlaxFormat:
    """Reads the files of `flax.serialization`, without Flax. It cannot write them."""

    def open(self, location: Location, *, trust: bool) -> Reader:
        tree = read_tree(location)
        if _points_elsewhere(tree):
            raise NotFoundError(
                f"{location} only lists the arrays that are stored beside it; name its folder"
            )
        return Reader(foreign_record(tree))

    def write(self, location: Location, record: Record, *, overwrite: bool, team: Team) -> None:
        raise UnsupportedError("the format 'flax' cannot be written; choose another format")


def read_tree(location: Location) -> Any:
    """Give a file's tree, with arrays that read their data on demand."""
    try:
        return _File(location).tree()
    except (ValueError, TypeError, LookupError, RecursionError, SyntaxError) as error:
        if "trailing characters" in str(error):
            raise UnsupportedError(
                f"{location} has more bytes after its first msgpack value, unlike a file of "
                "Flax; if it holds several values, give each a file of its own"
            ) from error
        raise CorruptError(
            f"{location} is damaged or cut short: {str(error)[:200]!a}; use another copy"
        ) from error


def stored_apart(node: Any) -> str | None:
    """Give the name of the array that a node stands for, in the index of Orbax or T5X."""
    if isinstance(node, str) and node.startswith(_PLACEHOLDER):
        return node.removeprefix(_PLACEHOLDER)
    if not (isinstance(node, dict) and node.keys() >= {"driver", "kvstore"}):
        return None
    # A TensorStore spec. Whatever store it names, the array is in the folder of the index.
    store = node["kvstore"]
    path = store.get("path", node.get("path")) if isinstance(store, dict) else store
    return str(path).rstrip("/").rpartition("/")[2]


def _points_elsewhere(node: Any) -> bool:
    if stored_apart(node) is not None:
        return True
    children = node.values() if isinstance(node, dict) else node
    return isinstance(node, dict | list | tuple) and any(map(_points_elsewhere, children))


class _File:
    """A file that stays open for as long as one of its arrays is in use."""

    def __init__(self, location: Location) -> None:
        self._location, self._file, self._lock = location, location.open(), Lock()
        weakref.finalize(self, self._file.close)

    def read(self, offset: int, out: NDArray[Any]) -> None:
        with self._lock:
            self._file.seek(offset)
            if self._file.readinto(out) != out.size:  # type: ignore[attr-defined]
                raise CorruptError(f"{self._location} was cut short while open; use another copy")

    def tree(self) -> Any:
        mapping: Any
        if self._location.fs:
            mapping = self._file.read()
        else:
            # Decoding a mapping of the file touches only the pages that hold the structure.
            mapping = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        self._mapped_at = _address(mapping)
        return self._join_chunks(self._decode(mapping))

    def _decode(self, data: Any) -> Any:
        return msgspec.msgpack.decode(data, ext_hook=self._extension)

    def _extension(self, code: int, data: memoryview) -> object:
        if code == _COMPLEX:
            return complex(*self._decode(data))
        if code == _TUPLE:
            return tuple(self._decode(data))
        if code not in (_ARRAY, _SCALAR):
            raise UnsupportedError(f"{self._location} is msgpack, but not as Flax writes it")
        shape, name, values = _array_parts.decode(data)
        dtype = _dtype_named(name)
        if code == _SCALAR:
            return np.frombuffer(bytes(values), dtype).reshape(())[()]
        if dtype.kind in "USMm" or dtype.type is np.void:
            return np.frombuffer(values, dtype).reshape(shape).copy()
        # `values` is a view of the mapping, so its address tells its place in the file.
        extent = _Extent(offset=_address(values) - self._mapped_at, size=len(values))
        return _StoredArray(self, shape, dtype, [extent])

    def _join_chunks(self, node: Any) -> Any:
        """Put together the arrays that were too large for one msgpack value."""
        if isinstance(node, str) and node.startswith(_ELSEWHERE):
            raise UnsupportedError(
                f"{self._location} keeps its multi-process arrays in another folder; restore it "
                "with flax.training.checkpoints, and save that"
            )
        if not isinstance(node, dict):
            return node
        if node.keys() >= {b"nd", b"data"}:
            raise UnsupportedError(
                f"{self._location} holds the arrays of msgpack-numpy; load it with that, and save "
                "the arrays"
            )
        if _CHUNKED not in node:
            return {key: self._join_chunks(child) for key, child in node.items()}
        shape, chunks = _as_list(node["shape"]), _as_list(node["chunks"])
        if not all(isinstance(chunk, _StoredArray) for chunk in chunks):
            raise ValueError("a chunk is not an array")
        extents = [extent for chunk in chunks for extent in chunk.extents]
        return _StoredArray(self, tuple(shape), chunks[0].dtype, extents)


def _dtype_named(name: str) -> np.dtype[Any]:
    if not (sized := _SIZED_DTYPE.fullmatch(name)):
        return np.dtype(name)
    code, bits = {"str": ("U", 32), "bytes": ("S", 8), "void": ("V", 8)}[sized[1]]
    return np.dtype(f"{code}{int(sized[2]) // bits}")


def _as_list(numbered: Any) -> list[Any]:
    """Flax stores a list as a dict with the keys "0", "1" and so on."""
    return [numbered[str(index)] for index in range(len(numbered))]


def _address(buffer: Any) -> int:
    return int(np.frombuffer(buffer, np.uint8).ctypes.data)


class _StoredArray(Array):
    """An array whose bytes are these extents of a file, one after another."""

    def __init__(
        self, file: _File, shape: tuple[int, ...], dtype: Any, extents: list[_Extent]
    ) -> None:
        super().__init__(shape, dtype)
        self._file, self.extents = file, extents
        stored_bytes = sum(extent.size for extent in extents)
        if any(size < 0 for size in shape) or prod(shape) * dtype.itemsize != stored_bytes:
            raise ValueError(f"an array's data does not have the size of {dtype}{list(shape)}")

    def get(self, box: Box) -> NDArray[Any]:
        # The whole rows that the box touches are one run of the array's bytes.
        whole = Box.whole(self.shape)
        rows = Box(box.offset[:1] + whole.offset[1:], box.shape[:1] + whole.shape[1:])
        out = np.empty(rows.size * self.dtype.itemsize, np.uint8)
        first_row = rows.offset[0] if self.shape else 0
        # Where the run starts, counted from the start of the extent at hand.
        start = first_row * prod(self.shape[1:]) * self.dtype.itemsize
        for offset, size in self.extents:
            first, stop = max(start, 0), min(start + out.size, size)
            if first < stop:
                self._file.read(offset + first, out[first - start : stop - start])
            start -= size
        values: NDArray[Any] = out.view(self.dtype).reshape(rows.shape)[box.slices(rows)]
        return values
