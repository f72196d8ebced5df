"""A large object that goes up in parts, side by side."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from relume._storage.retries import retry

_PART_STEP = 8 << 20
"""S3 and Cloud Storage want at least 5 MiB in every part but the last."""
_MOST_PARTS = 10_000


def part_size(size: int) -> int:
    return _PART_STEP * max(1, -(-size // (_PART_STEP * _MOST_PARTS)))


class Parts(Protocol):
    """One store's requests for one upload. Each method may be called again after a failure.

    Parts are numbered from 1. A receipt is whatever the store needs to hear of a part at the end.
    """

    def adopt(self) -> dict[int, tuple[int, Any]] | None:
        """Take up an unfinished upload of the object, and give each part's size and receipt."""

    def begin(self) -> None: ...
    def send(self, number: int, data: bytes) -> Any: ...
    def join(self, receipts: list[Any]) -> None: ...
    def discard(self) -> None:
        """Remove whatever is left of the parts."""


class Target(Protocol):
    """The place of the object."""

    def size(self) -> int | None: ...
    def conclude(self, send: Callable[[], None], is_done: Callable[[], bool]) -> None: ...
    def has_stamp(self, stamp: str) -> bool: ...


class Upload(Protocol):
    """A large object on its way to a store, from `Location.start_upload`."""

    part_size: int
    """The size in bytes of every part but the last."""

    def missing(self) -> list[int]:
        """Give the first byte of each part that the store lacks."""

    def send(self, start: int, data: bytes) -> None:
        """Upload one part. Any thread may call it, in any order."""

    def finish(self) -> None:
        """Make the object appear."""

    def close(self) -> None:
        """Discard the parts, which are billed though they may show in no listing."""


class RetriedUpload:
    """The parts of one object that the store has so far. It retries each of their requests."""

    def __init__(self, place: Target, parts: Parts, size: int, stamp: str, resume: bool) -> None:
        self._place, self._parts, self._size, self._stamp = place, parts, size, stamp
        self.part_size = part_size(size)
        self._starts = range(0, size, self.part_size)
        found = retry(place, parts.adopt) if resume else None
        self._is_adopted = found is not None
        if found is None:
            retry(place, parts.begin)
        self._receipts: dict[int, Any] = {}
        """By the part's first byte."""
        for number, (length, receipt) in (found or {}).items():
            start = (number - 1) * self.part_size
            if length == min(self.part_size, size - start):
                self._receipts[start] = receipt

    def missing(self) -> list[int]:
        return [start for start in self._starts if start not in self._receipts]

    def send(self, start: int, data: bytes) -> None:
        number = start // self.part_size + 1
        self._receipts[start] = retry(self._place, partial(self._parts.send, number, data))

    def finish(self) -> None:
        receipts = [self._receipts[start] for start in self._starts]
        self._place.conclude(partial(self._parts.join, receipts), self._is_done)
        self.close()

    def _is_done(self) -> bool:
        if self._is_adopted:
            # It may have the stamp of whoever began it. Whoever resumes must verify anyway.
            return self._place.size() == self._size
        return self._place.has_stamp(self._stamp)

    def close(self) -> None:
        with suppress(OSError):
            retry(self._place, self._parts.discard)
