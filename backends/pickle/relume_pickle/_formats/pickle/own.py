"""The pickles that relume writes: ordinary ones, with a manifest where `pickle.load` drops it.

The stream holds a mark, each stored array, the tree, and the manifest. All but the tree are
popped at once, and the tree refers to the arrays through the memo.
"""

import pickle
import struct
from collections import defaultdict
from collections.abc import Sequence
from io import BytesIO
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from relume.foreign import Span, SpanArray, parsing
from relume.plugin import (
    Box,
    Leaf,
    Reader,
    Record,
    decode_manifest,
    encode_manifest,
    materialise,
)
from relume_pickle._formats.specs import END, START

_LENGTH = struct.Struct("<Q")
_AFTER_ARRAY = pickle.TUPLE + pickle.REDUCE + pickle.MEMOIZE + pickle.POP


def _before_array(leaf: Leaf) -> bytes:
    """Begin the call `numpy.ndarray(shape, dtype, bytearray)`, which every NumPy knows."""
    if leaf.dtype.type.__module__ == "numpy":
        dtype = f"V{leaf.dtype.str}\n"
    else:
        dtype = f"cml_dtypes\n{leaf.dtype.name}\n"
    shape = "".join(f"I{size}\n" for size in leaf.shape)
    call = f"cnumpy\nndarray\n(({shape}t{dtype}"
    return call.encode() + pickle.BYTEARRAY8 + _LENGTH.pack(leaf.nbytes)


def _before_manifest(size: int) -> bytes:
    return pickle.BINBYTES8 + _LENGTH.pack(size)


def _after_manifest(size: int) -> bytes:
    return pickle.POP + pickle.SHORT_BINBYTES + b"\x08" + _LENGTH.pack(size) + pickle.POP + END


class _TreePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A factory of the user's own would have to be imported to open the file.
        if type(value) is defaultdict and getattr(value.default_factory, "__module__", "") not in (
            "builtins",
            "collections",
        ):
            return defaultdict, (), None, None, iter(value.items())
        return NotImplemented


def _pickle_tree(record: Record) -> bytes:
    pickler = _TreePickler(data := BytesIO(), protocol=5)
    pickler.memo = {id(leaf): (index, leaf) for index, leaf in enumerate(record.stored)}
    pickler.dump(
        materialise(record.tree, lambda leaf: None if leaf.omitted else record.owner(leaf))
    )
    # The STOP that ends it is inside a frame, so it is replaced and not removed.
    return data.getvalue()[2:-1] + pickle.MEMOIZE


def write(file: IO[bytes], record: Record) -> None:
    file.write(START)
    for leaf in record.stored:
        file.write(_before_array(leaf))
        file.write(np.ascontiguousarray(leaf.read()).reshape(-1).view(np.uint8).data)
        file.write(_AFTER_ARRAY)
    file.write(tree := _pickle_tree(record))
    manifest = encode_manifest(record, xxh3_64_hexdigest(tree))
    file.write(_before_manifest(len(manifest)) + manifest + _after_manifest(len(manifest)))


def is_own(file: Span) -> bool:
    """Either mark will do, so that damage to one is not mistaken for another tool's pickle."""
    if file.size < max(len(START), len(END)):
        return False
    return (
        file.part(0, len(START)).read() == START
        or file.part(file.size - len(END), len(END)).read() == END
    )


class OwnReader(Reader):
    """Reads arrays by position. Between them, its checks cover every byte of the file."""

    def __init__(self, file: Span) -> None:
        self._file = file
        self._starts: dict[Leaf, int] = {}
        with parsing(file.where):
            end = file.size - len(_after_manifest(0))
            (size,) = _LENGTH.unpack(file.part(end + 3, _LENGTH.size).read())
            self._expect(end, _after_manifest(size))
            record, digest = decode_manifest(file.part(end - size, size).read(), file.where, str)
            end -= size + len(_before_manifest(size))
            self._expect(end, _before_manifest(size))
            self._expect(0, START)
            start = len(START)
            for leaf in record.stored:
                self._starts[leaf] = start = start + len(_before_array(leaf))
                start += leaf.nbytes + len(_AFTER_ARRAY)
            if xxh3_64_hexdigest(file.part(start, end - start).read()) != digest:
                raise ValueError("its tree is not what was saved")
        super().__init__(record, self._values, file.where)

    def _expect(self, start: int, expected: bytes) -> None:
        if self._file.part(start, len(expected)).read() != expected:
            raise ValueError(f"it is cut short, or changed near byte {start:,}")

    def _values(self, leaf: Leaf) -> NDArray[Any]:
        array = SpanArray(self._file, leaf.shape, leaf.dtype, self._starts[leaf])
        return array.get(Box.whole(leaf.shape))

    def probe(self, wanted: Sequence[tuple[Leaf, Box]]) -> None:
        for leaf in dict(wanted):
            start, before = self._starts[leaf], _before_array(leaf)
            with parsing(f"{leaf.name} in {self._file.where}"):
                self._expect(start - len(before), before)
                self._expect(start + leaf.nbytes, _AFTER_ARRAY)

    def close(self) -> None:
        super().close()
        self._file.close()
