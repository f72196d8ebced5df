"""The msgpack files of `flax.serialization`, which older releases of Orbax wrote too."""

import mmap
import re
from math import prod
from typing import Any

import msgspec
import numpy as np

from relume import CorruptError, NotFoundError, UnsupportedError
from relume.foreign import ChunkedArray, Span, SpanArray
from relume.plugin import Box, Location, Reader, Record, Team, foreign_record
from relume_jax._formats.specs import FLAX_ARRAY

_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4
"""The codes of the msgpack extensions that Flax and Orbax use."""
_CHUNKED = "__msgpack_chunked_array__"
_ELSEWHERE = "//GDAPlaceholder:"
_PLACEHOLDER = "PLACEHOLDER://"
_SIZED_DTYPE = re.compile(r"(str|bytes|void)([0-9]+)")
"""Flax writes a dtype's name. These end in a number of bits, and NumPy cannot read them back."""
_array_parts = msgspec.msgpack.Decoder(tuple[tuple[int, ...], str, memoryview])


class FlaxFormat:
    """Reads the files of `flax.serialization`, without Flax. It cannot write them."""

    def open(self, location: Location, *, trust: bool) -> Reader:
        try:
            tree = read_tree(location)
        except CorruptError as error:
            # Msgpack has no signature, so a file of another kind may begin like it by chance.
            if FLAX_ARRAY.search(location.head):
                raise
            raise UnsupportedError(
                f"{location} only begins like a file of Flax; if it was saved as one, it has "
                "changed or was cut short, so use another copy"
            ) from error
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
        self._location, self._file = location, location.open()
        self._span = Span.of(self._file, location)

    def tree(self) -> Any:
        mapping: Any
        if self._location.fs:
            self._file.seek(0)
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
        _require_size(shape, dtype, len(values))
        # `values` is a view of the mapping, so its address tells its place in the file.
        span = self._span.part(_address(values) - self._mapped_at, len(values))
        return SpanArray(span, shape, dtype)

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
        return _joined(tuple(_as_list(node["shape"])), _as_list(node["chunks"]))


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


def _require_size(shape: tuple[int, ...], dtype: np.dtype[Any], nbytes: int) -> None:
    if prod(shape) * dtype.itemsize != nbytes:
        raise ValueError(f"an array's data does not have the size of {dtype}{list(shape)}")


def _joined(shape: tuple[int, ...], runs: list[Any]) -> ChunkedArray:
    """Give the array whose values, in C order, are those of several flat ones."""
    if not all(type(run) is SpanArray for run in runs):
        raise ValueError("a chunk is not an array")
    dtype = runs[0].dtype
    _require_size(shape, dtype, sum(run.span.size for run in runs))
    parts, start = {}, 0
    for run in runs:
        stop, position = start + run.span.size // dtype.itemsize, 0
        for box in Box.whole(shape).span(start, stop):
            parts[box] = SpanArray(run.span, box.shape, dtype, position)
            position += box.size * dtype.itemsize
        start = stop
    return ChunkedArray(shape, dtype, [*parts], parts.__getitem__)
