"""The Zarr arrays of an Orbax folder in a store. A read fetches the chunks that it touches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorstore as ts
from numpy.typing import NDArray

from relume.plugin import Box, run_in_threads
from relume_jax._formats.orbax.array_files import ArrayFiles
from relume_jax._formats.orbax.grid import chunks_touched
from relume_jax._formats.orbax.ocdbt import Values, in_memory

_THREADS = 8
BYTES_AT_ONCE = 256 << 20
"""Fewer threads fetch chunks that are so large that together they would pass this."""


class RemoteArray:
    """One array. It keeps its metadata, and none of its chunks."""

    def __init__(self, values: Values, name: str, spec: dict[str, Any], zarr3: bool) -> None:
        self._spec = spec | {"driver": "zarr3" if zarr3 else "zarr"}
        self.files = ArrayFiles(values, name, zarr3)
        empty = self._decoder({})
        self.shape, self.dtype = tuple(empty.shape), empty.dtype.numpy_dtype
        # Where Zarr 3 packs small chunks into one value, the whole value is fetched.
        self.chunk: Sequence[int] = empty.chunk_layout.write_chunk.shape or ()

    def _decoder(self, chunks: dict[str, bytes]) -> Any:
        stored = {self.files.metadata_key: self.files.text} | chunks
        return ts.open(self._spec, kvstore=in_memory(stored), read=True).result()

    def read(self, box: Box) -> NDArray[Any]:
        out = np.empty(box.shape, self.dtype)
        if not out.size:
            return out

        def fill(touched: tuple[tuple[int, ...], Box]) -> None:
            position, shared = touched
            key = self.files.chunk_key(position)
            data = self.files.get(key)
            # The spec says whether a chunk that is absent is zeros or damage.
            decoder = self._decoder({} if data is None else {key: data})
            out[shared.slices(box)] = decoder[shared.slices()].read().result()

        chunk_bytes = int(np.prod(self.chunk)) * out.itemsize
        threads = max(1, min(_THREADS, BYTES_AT_ONCE // chunk_bytes))
        run_in_threads(fill, list(chunks_touched(box, self.chunk)), threads)
        return out
