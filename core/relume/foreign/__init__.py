"""What the readers of other tools' files share. None of it runs code that a file names."""

from relume.foreign._loose import loose_record
from relume.foreign._opcodes import Call
from relume.foreign._shards import file_in, read_shards
from relume.foreign._span import Span, SpanArray, SpanReader, parsing
from relume.foreign._unpickle import Unpickler

__all__ = [
    "Call",
    "Span",
    "SpanArray",
    "SpanReader",
    "Unpickler",
    "file_in",
    "loose_record",
    "parsing",
    "read_shards",
]
