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
_BEFORE_LAST_LENGTH = pickle.POP + pickle.SHORT_BINBYTES + bytes([_LENGTH.size])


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
    """End the file with the manifest's size, from which a reader finds the manifest."""
    return _BEFORE_LAST_LENGTH + _LENGTH.pack(size) + pickle.POP + END


class _TreePickler(pickle.Pickler):
    """Leaves out a `defaultdict`'s factory if opening the file would have to import it."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not defaultdict:
            return NotImplemented
        if getattr(value.default_factory, "__module__", "") in ("builtins", "collections"):
            return NotImplemented
        return defaultdict, (), None, None, iter(value.items())


def _pickle_tree(record: Record) -> bytes:
    data = BytesIO()
    pickler = _TreePickler(data, protocol=5)
    # The stream has memoized the arrays by now, so each leaf is written as a reference to its own.
    pickler.memo = {id(leaf): (index, leaf) for index, leaf in enumerate(record.stored)}
    pickler.dump(
        materialise(record.tree, lambda leaf: None if leaf.omitted else record.owner(leaf))
    )
    # `START` has the two bytes of the protocol already. The STOP at the end is inside a frame,
    # whose length is fixed, so a harmless opcode takes its place.
    return data.getvalue()[2:-1] + pickle.MEMOIZE


def write(file: IO[bytes], record: Record) -> None:
    file.write(START)
    for leaf in record.stored:
        file.write(_before_array(leaf))
        file.write(np.ascontiguousarray(leaf.read()).reshape(-1).view(np.uint8).data)
        file.write(_AFTER_ARRAY)
    tree = _pickle_tree(record)
    file.write(tree)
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
    """Owns the open file, and knows where each array starts in it.

    Every byte is checked: the manifest and the tree on opening, the opcodes around an array in
    `probe`, and its values when they are read.
    """

    def __init__(self, file: Span) -> None:
        self._file = file
        self._starts: dict[Leaf, int] = {}
        with parsing(file.where):
            record, tree_digest, tree_end = self._read_manifest()
            self._expect(0, START)
            position = len(START)
            for leaf in record.stored:
                self._starts[leaf] = position + len(_before_array(leaf))
                position = self._starts[leaf] + leaf.nbytes + len(_AFTER_ARRAY)
            if xxh3_64_hexdigest(file.part(position, tree_end - position).read()) != tree_digest:
                raise ValueError("its tree is not what was saved")
        super().__init__(record, self._array, file.where)

    def _read_manifest(self) -> tuple[Record, str, int]:
        """Read back from the end. Give the record, the tree's digest, and where the tree ends."""
        file = self._file
        end = file.size - len(_after_manifest(0))
        (size,) = _LENGTH.unpack(file.part(end + len(_BEFORE_LAST_LENGTH), _LENGTH.size).read())
        self._expect(end, _after_manifest(size))
        record, tree_digest = decode_manifest(file.part(end - size, size).read(), file.where, str)
        tree_end = end - size - len(_before_manifest(size))
        self._expect(tree_end, _before_manifest(size))
        return record, tree_digest, tree_end

    def _expect(self, start: int, expected: bytes) -> None:
        if self._file.part(start, len(expected)).read() != expected:
            raise ValueError(f"it is cut short, or changed near byte {start:,}")

    def _array(self, leaf: Leaf) -> SpanArray:
        return SpanArray(self._file, leaf.shape, leaf.dtype, self._starts[leaf])

    def probe(self, wanted: Sequence[tuple[Leaf, Box]]) -> None:
        for leaf in dict(wanted):
            start, before = self._starts[leaf], _before_array(leaf)
            with parsing(f"{leaf.name} in {self._file.where}"):
                self._expect(start - len(before), before)
                self._expect(start + leaf.nbytes, _AFTER_ARRAY)

    def close(self) -> None:
        super().close()
        self._file.close()
