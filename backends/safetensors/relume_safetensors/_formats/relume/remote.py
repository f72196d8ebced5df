"""Data files in an object store: streamed from memory, and read by range."""

import errno
from contextlib import nullcontext, suppress
from threading import Lock

from relume.plugin import Location, Upload
from relume_safetensors._formats.relume.layout import Places

_SMALL = 8 << 20
_ONE_CONNECTION = {"ftp", "sftp"}
_turns = Lock()


class _Whole:
    """A small new object, which goes up in one request."""

    threads = 1

    def __init__(self, location: Location) -> None:
        self._location = location
        self._windows: list[bytes] = []

    def write(self, start: int, data: memoryview) -> None:
        self._windows.append(bytes(data))

    def finish(self) -> None:
        self._location.put(b"".join(self._windows), overwrite=True)

    def close(self) -> None:
        self._windows.clear()


class _Stream:
    """A new object in any fsspec store, written in order."""

    threads = 1

    def __init__(self, location: Location) -> None:
        self._location = location
        with location.store() as fs:
            self._file = fs.open(location.path, "wb")

    def write(self, start: int, data: memoryview) -> None:
        with self._location.store():
            self._file.write(data)

    def finish(self) -> None:
        with self._location.store():
            self._file.close()

    def close(self) -> None:
        # After a failure this leaves debris at worst, and its own error would hide the cause.
        with suppress(OSError):
            self.finish()


class _InParts:
    """A large new object. The thread that brings a part's last window uploads that part.

    Windows are handed out in order, so memory holds at most one part more than there are threads.
    """

    threads = 6

    def __init__(self, upload: Upload, size: int) -> None:
        self._upload, self._size = upload, size
        self._lock = Lock()
        self._filling: dict[int, dict[int, bytes]] = {}
        """The windows of each part that is not whole yet, all by their first bytes."""

    def write(self, start: int, data: memoryview) -> None:
        part = start - start % self._upload.part_size
        if (body := self._add(part, start, bytes(data))) is not None:
            self._upload.send(part, body)

    def _add(self, part: int, start: int, window: bytes) -> bytes | None:
        """Give the whole part if this window completes it."""
        wanted = min(self._upload.part_size, self._size - part)
        with self._lock:
            windows = self._filling.setdefault(part, {})
            windows[start] = window
            if sum(map(len, windows.values())) < wanted:
                return None
            del self._filling[part]
        return b"".join(windows[start] for start in sorted(windows))

    def finish(self) -> None:
        self._upload.finish()

    def close(self) -> None:
        self._filling.clear()
        self._upload.close()


def remote_sink(location: Location, size: int) -> _Whole | _InParts | _Stream:
    if upload := location.start_upload(size):
        return _InParts(upload, size)
    return _Whole(location) if size <= _SMALL else _Stream(location)


class RemoteSource:
    """An object that several threads read by range."""

    threads = 8

    def __init__(self, location: Location) -> None:
        self._location = location

    def read(
        self, start: int, stop: int, scratch: memoryview, places: Places, *, again: bool
    ) -> tuple[memoryview, bool]:
        location = self._location
        with _turns if str(location).partition(":")[0] in _ONE_CONNECTION else nullcontext():
            data = location.read(start, stop - start)
            # A reply that is cut short is damage only if the object itself is.
            if len(data) != stop - start and (location.size() or 0) >= stop:
                raise OSError(
                    errno.EIO,
                    f"{location} sent {len(data):,} bytes for a range of {stop - start:,}",
                )
        return memoryview(data), False
