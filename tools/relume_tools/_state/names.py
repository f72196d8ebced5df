"""Compares paths loosely: a dot and a slash both end a segment of a name.

Tools flatten trees in different ways, so `{"a.b": x}`, `{"a/b": x}` and `{"a": {"b": x}}` all have
the segments `("a", "b")`.
"""

import re
from collections.abc import Container, Iterable

from relume.plugin import Keys, spell

Segments = tuple[str, ...]
_SEPARATORS = "./"
_SEPARATOR = re.compile(f"[{_SEPARATORS}]")


def split_name(name: str, *, maxsplit: int = 0) -> list[str]:
    """Cut a name at every dot and slash, or at the first `maxsplit` of them."""
    return _SEPARATOR.split(name, maxsplit=maxsplit)


def segments(keys: Iterable[object]) -> Segments:
    return tuple(part for key in keys for part in split_name(str(key)))


def slashed(name: str) -> str:
    """Write a name with a slash between all its segments: `a.b/c` is `a/b/c`."""
    return "/".join(split_name(name))


def without_segments(keys: Keys, unwanted: Container[int]) -> Keys:
    """Take the segments at these positions out of a path, which otherwise keeps its spelling.

    Without segments 0 and 2, `("a", "b.c.d")` is `("b.d",)`.
    """
    result = []
    position = 0
    for key in keys:
        pieces = _with_separators(str(key))
        kept = [piece for index, piece in enumerate(pieces, position) if index not in unwanted]
        if kept == pieces:
            result.append(key)
        elif kept:
            result.append("".join(kept).rstrip(_SEPARATORS))
        position += len(pieces)
    return tuple(result)


def _with_separators(name: str) -> list[str]:
    """Cut a name after each separator: `a.b/c` gives `a.`, `b/` and `c`."""
    pieces = []
    start = 0
    for segment in split_name(name):
        end = start + len(segment) + 1
        pieces.append(name[start:end])
        start = end
    return pieces


def label(keys: Keys) -> str:
    """Write a path for a message. The root is `/`."""
    return spell(keys) or "/"
