"""Ranges of data files that have been verified, and that are still in memory."""

from collections.abc import Callable, Sequence

from relume_safetensors._formats.header import ALIGNMENT
from relume_safetensors._formats.relume.layout import WINDOW

Span = tuple[int, int, int]
"""A file's number, and a start and a stop within one of its windows."""
Reserve = Callable[[int], memoryview | None]
"""Gives at least so many bytes from the start of a page, if it can."""


class Kept:
    """Lets a restore that follows a verification do without the storage, and without hashing."""

    def __init__(self, spans: Sequence[Span] = (), reserve: Reserve | None = None) -> None:
        starts, size = {}, 0
        for span in spans:
            # Direct I/O reads whole pages.
            _, start, stop = span
            starts[span], size = size, size + stop + -stop % ALIGNMENT - start + start % ALIGNMENT
        self._memory = reserve(size) if reserve and size else None
        self._starts = starts if self._memory else {}
        self._by_window: dict[tuple[int, int], list[tuple[int, memoryview]]] = {}

    def __bool__(self) -> bool:
        return bool(self._starts)

    def room_for(self, span: Span) -> memoryview | None:
        """Give the memory that a span is to be read into."""
        start = self._starts.get(span)
        return None if start is None or self._memory is None else self._memory[start:]

    def add(self, span: Span, data: memoryview) -> None:
        """Keep a span's verified bytes. A store's client has read them into memory of its own."""
        room = self.room_for(span)
        assert room is not None
        if data.obj is not room.obj:
            room[: len(data)] = data
            data = room[: len(data)]
        file, start, _ = span
        self._by_window.setdefault((file, start // WINDOW), []).append((start, data))

    def find(self, span: Span) -> memoryview | None:
        file, start, stop = span
        for base, data in self._by_window.get((file, start // WINDOW), ()):
            if base <= start and stop <= base + len(data):
                return data[start - base : stop - base]
        return None
