"""Reads a checkpoint that TensorFlow wrote by itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from relume import CorruptError
from relume.foreign import ChunkedArray, SpanArray
from relume.plugin import Array, Box, Keys, Leaf, Reader, foreign_record
from relume_tf._formats.names import tree_of, with_optimizer_noted
from relume_tf._formats.tf.bundle import Bundle
from relume_tf._formats.tf.graph import GRAPH_KEY, ObjectGraph
from relume_tf._framework.iterators import iterator_state
from relume_tf._names import keys_of


class ForeignReader(Reader):
    """Names a bundle's tensors by its object graph.

    It remembers which tensors it has checked, until `verify`. Of those that can only be read whole,
    it holds the last.
    """

    def __init__(self, bundle: Bundle) -> None:
        bundle.check_files()
        self._bundle = bundle
        self._held: dict[str, NDArray[Any]] = {}
        self._opened: dict[str, SpanArray | ChunkedArray] = {}
        try:
            graph = ObjectGraph(bundle.tensor(GRAPH_KEY) if GRAPH_KEY in bundle.shapes else None)
            paths, iterators = graph.tensors(), graph.iterators()
            untracked, optimizers = graph.untracked_weights(), graph.optimizers()
        except (DecodeError, LookupError, ValueError) as error:
            raise CorruptError(f"{bundle.prefix} has a damaged object graph") from error
        values: list[tuple[Keys, object]] = []
        for key in sorted(bundle.shapes.keys() - {GRAPH_KEY}):
            keys = paths.get(key) or keys_of(key.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE"))
            dtype = bundle.dtypes[key]
            if dtype == tf.string:
                values.append((keys, np.array(bundle.tensor(key), object).tolist()))
            elif dtype == tf.variant and key in iterators:
                state = iterator_state(bundle.serialized_variant(key))
                values += [((*iterators[key], name), value) for name, value in state.items()]
            elif dtype.is_quantized:
                integers = np.dtype(dtype.name.removeprefix("q"))
                values.append((keys, _Tensor(self, key, tuple(bundle.shapes[key]), integers)))
            elif dtype.is_numpy_compatible:
                shape = tuple(bundle.shapes[key])
                tensor = _Tensor(self, key, shape, np.dtype(dtype.as_numpy_dtype))
                values.append((keys, tensor))
                if key in untracked:
                    values.append((untracked[key], tensor))
        tree = tree_of(values, bundle.prefix)
        for keys, recorded in optimizers.items():
            tree = with_optimizer_noted(tree, keys, recorded)
        super().__init__(foreign_record(tree))
        self.checksummed = True

    def verify(self, leaves: Sequence[Leaf]) -> list[str]:
        self._opened.clear()
        return super().verify(leaves)

    def close(self) -> None:
        self._held = {}
        self._bundle.close()

    def fill(self, key: str, box: Box, out: NDArray[Any]) -> None:
        shape = tuple(self._bundle.shapes[key])
        if array := self._opened.get(key) or self._bundle.array(key, shape, out.dtype):
            self._opened[key] = array
            array.fill(box, out)
        else:
            out[...] = self._whole(key)[box.slices()]

    def _whole(self, key: str) -> NDArray[Any]:
        """Read a tensor, and keep the last, which may be asked for in parts."""
        if (values := self._held.get(key)) is None:
            self._held = {}  # The last tensor is freed before the next takes its memory.
            values = np.asarray(self._bundle.tensor(key))
            self._held = {key: values}
        return values


class _Tensor(Array):
    """A tensor in a bundle. Its values are read on demand."""

    def __init__(
        self, reader: ForeignReader, key: str, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        super().__init__(shape, dtype)
        self._reader = reader
        self.storage = self._key = key

    def get(self, box: Box) -> NDArray[Any]:
        self.fill(box, out := np.empty(box.shape, self.dtype))
        return out

    def fill(self, box: Box, out: NDArray[Any]) -> None:
        """Read a box straight into `out`, which may have any strides."""
        if box.size:
            self._reader.fill(self._key, box, out)
