"""What the formats of other tools share. None of it runs code that a file names."""

from relume.foreign._chunks import ChunkedArray
from relume.foreign._loose import loose_record
from relume.foreign._npy import read_npy
from relume.foreign._opcodes import Call
from relume.foreign._shards import file_in, read_shards
from relume.foreign._span import Span, SpanArray, SpanReader, parsing
from relume.foreign._unpickle import Unpickler
from relume.foreign._writing import staged_together, warn_of_losses
from relume.foreign._zip import Zip

__all__ = [
    "Call",
    "ChunkedArray",
    "Span",
    "SpanArray",
    "SpanReader",
    "Unpickler",
    "Zip",
    "file_in",
    "loose_record",
    "parsing",
    "read_npy",
    "read_shards",
    "staged_together",
    "warn_of_losses",
]
