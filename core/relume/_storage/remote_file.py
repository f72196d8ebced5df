"""An object in a store as a file. It reads by range, so that each failure is an OSError."""

from __future__ import annotations

import errno
import io
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relume._storage.location import Location


class RemoteFile(io.RawIOBase):
    def __init__(self, location: Location) -> None:
        if (size := location.size()) is None:
            raise FileNotFoundError(errno.ENOENT, "No such object", str(location))
        self._location, self._size, self._position = location, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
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
        data = self._location.read(self._position, max(0, min(size, self._size - self._position)))
        self._position += len(data)
        return data
