"""Every refusal and warning that relume gives. A failure of the storage stays an OSError."""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from heapq import nlargest

_WORD = re.compile(r"[^/.]+")
_MOST_SEARCHED = 20_000
_COMPARED_CLOSELY = 100


class Error(Exception):
    """The base of relume's errors. A failure of the storage itself is an `OSError`."""

    modified: bool = False
    """Whether the restore that raised this had already changed its target."""


class NotFoundError(Error):
    """There is no checkpoint at the path, or nothing under the prefix."""


class ExistsError(Error):
    """The save would replace something that it was not told to replace."""


class VersionError(Error):
    """The checkpoint or plugin was made for a version that this release does not know."""


class ContractError(Error):
    """The checkpoint, the state and the options do not fit together, as when a shape differs."""


class CorruptError(Error):
    """The checkpoint is damaged."""


class UnsupportedError(Error):
    """No installed backend can handle this object, file or request."""


class UntrustedError(Error):
    """Going on would run code that the file names."""


class GroupError(Error):
    """The ranks of a job did not meet, or did not agree."""


class InexactWarning(UserWarning):
    """This call went ahead, and the run may not resume exactly. Make it an error to be strict."""


def about(path: str, message: str) -> str:
    return f"{path}: {message}" if path else message


def listing(names: Iterable[object], limit: int = 50) -> str:
    """Join names for a message, and count those past the limit."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def nearest(name: str, known: Collection[str]) -> str:
    """Suggest what a mistyped name may have meant, as the tail of a message."""
    if len(known) > _MOST_SEARCHED:
        return ""
    candidates = list(known)
    if len(candidates) > _COMPARED_CLOSELY:
        # difflib is slow, so it gets only the names that have the most words in common.
        words = set(_WORD.findall(name))
        candidates = nlargest(
            _COMPARED_CLOSELY,
            known,
            key=lambda other: len(words.intersection(_WORD.findall(other))),
        )
    close = get_close_matches(name, candidates, n=1, cutoff=0.5)
    return f" (nearest: {close[0]!r})" if close else ""
