"""An object in a store as a file. It reads by range, so that each failure is an OSError."""

import errno
import io
import os
from collections.abc import Callable
from typing import Any


class RemoteFile(io.RawIOBase):
    """A position in an object of a known size. `read(start, size)` fetches a range of it."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self.read_range, self._size, self._position = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        if (position := origins[whence] + offset) < 0:
            raise OSError(errno.EINVAL, "Invalid argument")
        self._position = position
        return position

    def readall(self) -> bytes:
        return self._take(self._size)

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _take(self, size: int) -> bytes:
        data = self.read_range(self._position, max(0, min(size, self._size - self._position)))
        self._position += len(data)
        return data
