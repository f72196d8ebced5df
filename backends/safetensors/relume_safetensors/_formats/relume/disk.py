"""Data files on a disk or a mount: direct I/O where it is offered, and portable I/O elsewhere."""

import errno
import os
from contextlib import closing, suppress
from threading import Lock

from relume.plugin import Location
from relume_safetensors._formats.header import ALIGNMENT
from relume_safetensors._formats.relume.cache import is_cached
from relume_safetensors._formats.relume.file_system import NOT_OFFERED, can_reserve, kind_of
from relume_safetensors._formats.relume.layout import Places

_DIRECT_FROM = 256 << 10


def _open_direct(path: str, flags: int) -> int | None:
    if not hasattr(os, "O_DIRECT") or not hasattr(os, "pwrite") or not hasattr(os, "preadv"):
        return None
    try:
        return os.open(path, flags | os.O_DIRECT)
    except OSError as error:
        _tolerate(error)
        return None


def _tolerate(error: OSError) -> None:
    if error.errno not in NOT_OFFERED:
        raise error


class DiskSink:
    """A new file that several threads write, a window at a time."""

    def __init__(self, location: Location, size: int) -> None:
        # A mounted bucket takes only one stream of writes, in order, and FUSE mostly lets the
        # writes to a file through one at a time anyway.
        is_stream = kind_of(location.parent.path) == "fuse"
        self.threads = 1 if is_stream else 6
        self._file = open(location.path, "xb", buffering=0)
        self._position = 0
        self._lock = Lock()
        self._direct: int | None = None
        self._direct_works = size >= _DIRECT_FROM and not is_stream
        try:
            if self._direct_works:
                self._direct = _open_direct(location.path, os.O_WRONLY)
                self._reserve(size)
        except BaseException:
            self.close()
            raise

    def _reserve(self, size: int) -> None:
        # Writes that extend a file take turns. Writes into reserved space do not.
        if can_reserve(self._file.fileno()):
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
            if start != self._position:
                self._position = self._file.seek(start)
            while data:
                count = self._file.write(data)
                self._position, data = self._position + count, data[count:]

    def finish(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._file:
            if self._direct is not None:
                os.close(self._direct)


class DiskSource:
    """A file that several threads read. It is open from the first read until `close`."""

    threads = 4

    def __init__(self, location: Location) -> None:
        self._path = location.path
        self._lock = Lock()
        self._open: _OpenFile | None = None

    def read(
        self, start: int, stop: int, scratch: memoryview, places: Places, *, again: bool
    ) -> tuple[memoryview, bool]:
        """Give a range within one window, and whether parts of it went to their places instead.

        `again` says that the range will soon be wanted once more, so it is worth caching.
        """
        with self._lock:
            file = self._open = self._open or _OpenFile(self._path)
        try:
            return file.read(start, stop, scratch, places, again=again)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        # Another machine has removed or replaced the file. Opening it again shows which.
        with closing(_OpenFile(self._path)) as file:
            return file.read(start, stop, scratch, places, again=again)

    def close(self) -> None:
        if file := self._open:
            self._open = None
            file.close()


class _OpenFile:
    """The descriptors of a file that is being read: a plain one, and a direct one on first use."""

    def __init__(self, path: str) -> None:
        self._file = open(path, "rb", buffering=0)
        self._lock = Lock()
        self._direct: int | None = None
        self._direct_works = True
        self._preadv_works = hasattr(os, "preadv")

    def read(
        self, start: int, stop: int, scratch: memoryview, places: Places, *, again: bool
    ) -> tuple[memoryview, bool]:
        may_be_direct = self._direct_works and stop - start >= _DIRECT_FROM and not again
        if may_be_direct and not is_cached(self._file.fileno(), start, stop):
            with suppress(_Unavailable):
                return self._read_direct(start, stop, scratch), False
        position = start
        for offset, place in [*places.items(), (stop, scratch[:0])]:
            self._fill(scratch[position - start : offset - start], position)
            self._fill(place, offset)
            position = offset + len(place)
        return scratch[: stop - start], True

    def close(self) -> None:
        with self._file:
            if self._direct is not None:
                os.close(self._direct)

    def _read_direct(self, start: int, stop: int, scratch: memoryview) -> memoryview:
        with self._lock:
            if self._direct is None and self._direct_works:
                self._direct = _open_direct(self._file.name, os.O_RDONLY)
        if self._direct is None:
            self._direct_works = False
            raise _Unavailable
        first = start - start % ALIGNMENT
        try:
            done = os.preadv(self._direct, [scratch[: stop - first + -stop % ALIGNMENT]], first)
        except OSError as error:
            _tolerate(error)
            self._direct_works = False
            raise _Unavailable from error
        if done < stop - first:
            raise _Unavailable
        return scratch[start - first : stop - first]

    def _fill(self, buffer: memoryview, position: int) -> None:
        while buffer:
            if not (count := self._read_at(buffer, position)):
                raise EOFError
            buffer, position = buffer[count:], position + count

    def _read_at(self, buffer: memoryview, position: int) -> int:
        if self._preadv_works:
            try:
                return os.preadv(self._file.fileno(), [buffer], position)
            except OSError as error:
                _tolerate(error)
                self._preadv_works = False
        with self._lock:
            self._file.seek(position)
            return self._file.readinto(buffer)


class _Unavailable(Exception):
    """Direct I/O did not do the job."""
