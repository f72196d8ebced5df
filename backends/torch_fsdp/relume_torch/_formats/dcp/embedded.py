"""DCP's other serialisation, in which a data file ends with all its tensors as safetensors."""

from typing import Any

import msgspec
import numpy as np

from relume.foreign import Span, SpanArray, parsing
from relume.plugin import Box

_LENGTH_BYTES = 8


class _Tensor(msgspec.Struct):
    """One entry of the header. The offsets count from the end of the header."""

    data_offsets: tuple[int, int]


class _Position(msgspec.Struct):
    """Where a chunk belongs in its whole tensor."""

    saved_offsets: tuple[int, ...]


class EmbeddedSafetensors:
    """The header of the safetensors that start at an offset of a file. It keeps no file open."""

    def __init__(self, file: Span, offset: int) -> None:
        with parsing(file.where):
            size = int.from_bytes(file.part(offset, _LENGTH_BYTES).read(), "little")
            header = msgspec.json.decode(file.part(offset + _LENGTH_BYTES, size).read())
            positions = header.pop("__metadata__", {}).get("DCP_SHARDING_INFO", "{}")
            self._positions = msgspec.json.decode(positions, type=dict[str, _Position])
            self._tensors = msgspec.convert(header, dict[str, _Tensor])
            self._start = offset + _LENGTH_BYTES + size
            # A file that is cut short shows now, before any target has changed.
            file.part(self._start, max(each.data_offsets[1] for each in self._tensors.values()))

    def chunk(self, file: Span, name: str, box: Box, dtype: np.dtype[Any]) -> SpanArray:
        with parsing(file.where):
            start, stop = self._tensors[name].data_offsets
            # DCP keeps only the last, if one rank has several chunks of a tensor.
            position = self._positions.get(name, _Position(box.offset)).saved_offsets
            if position != box.offset or stop - start != box.size * dtype.itemsize:
                raise ValueError(f"it lacks the chunk of {name!r} at {list(box.offset)}")
            return SpanArray(file.part(self._start + start, stop - start), box.shape, dtype)
