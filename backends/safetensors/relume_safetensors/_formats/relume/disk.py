"""Data files on a local disk: direct I/O where the system offers it, and portable I/O elsewhere."""

import errno
import os
from contextlib import suppress
from io import FileIO
from threading import Lock

from relume.plugin import Location
from relume_safetensors._formats.header import ALIGNMENT
from relume_safetensors._formats.relume.cache import is_cached
from relume_safetensors._formats.relume.layout import Places

_DIRECT_FROM = 256 << 10
_NOT_OFFERED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)


def _open_direct(path: str, flags: int) -> int | None:
    if not hasattr(os, "O_DIRECT") or not hasattr(os, "pwrite") or not hasattr(os, "preadv"):
        return None
    try:
        return os.open(path, flags | os.O_DIRECT)
    except OSError as error:
        _tolerate(error)
        return None


def _tolerate(error: OSError) -> None:
    if error.errno not in _NOT_OFFERED:
        raise error


class DiskSink:
    """A new file that several threads write, a window at a time."""

    threads = 6

    def __init__(self, location: Location, size: int) -> None:
        self._file = open(location.path, "xb", buffering=0)
        self._lock = Lock()
        self._direct: int | None = None
        self._direct_works = size >= _DIRECT_FROM
        try:
            if self._direct_works:
                self._direct = _open_direct(location.path, os.O_WRONLY)
                self._reserve(size)
        except BaseException:
            self.close()
            raise

    def _reserve(self, size: int) -> None:
        # Writes that extend a file take turns. Writes into reserved space do not.
        if hasattr(os, "posix_fallocate"):
            try:
                os.posix_fallocate(self._file.fileno(), 0, size)
            except OSError as error:
                _tolerate(error)

    def write(self, start: int, data: memoryview) -> None:
        if self._direct is not None and self._direct_works:
            try:
                done = os.pwrite(self._direct, data[: len(data) - len(data) % ALIGNMENT], start)
                start, data = start + done, data[done:]
            except OSError as error:
                _tolerate(error)
                self._direct_works = False
        with self._lock:
            self._file.seek(start)
            while data:
                data = data[self._file.write(data) :]

    def finish(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._file:
            if self._direct is not None:
                os.close(self._direct)


class DiskSource:
    """A file that several threads read. It holds nothing open, however many files there are."""

    threads = 4

    def __init__(self, location: Location) -> None:
        self._path = location.path

    def read(
        self, start: int, stop: int, scratch: memoryview, places: Places, *, again: bool
    ) -> tuple[memoryview, bool]:
        """Give a range within one window, and whether parts of it went to their places instead.

        `again` says that the range will soon be wanted once more, so it is worth caching.
        """
        with open(self._path, "rb", buffering=0) as file:
            large = stop - start >= _DIRECT_FROM
            if large and not again and not is_cached(file.fileno(), start, stop):
                with suppress(_Unavailable):
                    return self._read_direct(start, stop, scratch), False
            file.seek(position := start)
            for offset, place in [*places.items(), (stop, scratch[:0])]:
                _fill(file, scratch[position - start : offset - start])
                _fill(file, place)
                position = offset + len(place)
            return scratch[: stop - start], True

    def _read_direct(self, start: int, stop: int, scratch: memoryview) -> memoryview:
        if (descriptor := _open_direct(self._path, os.O_RDONLY)) is None:
            raise _Unavailable
        first = start - start % ALIGNMENT
        try:
            done = os.preadv(descriptor, [scratch[: stop - first + -stop % ALIGNMENT]], first)
        except OSError as error:
            _tolerate(error)
            raise _Unavailable from error
        finally:
            os.close(descriptor)
        if done < stop - first:
            raise _Unavailable
        return scratch[start - first : stop - first]


def _fill(file: FileIO, buffer: memoryview) -> None:
    while buffer:
        if not (count := file.readinto(buffer)):
            raise EOFError
        buffer = buffer[count:]


class _Unavailable(Exception):
    """Direct I/O did not do the job."""
