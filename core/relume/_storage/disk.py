"""A local disk, or a file system that is mounted as one."""

import errno
import os
import stat
from contextlib import suppress
from typing import BinaryIO

_NOT_OFFERED = {errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EPERM, errno.EACCES, errno.EXDEV}


class DiskPlace:
    """One path on a disk. It holds nothing open."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __str__(self) -> str:
        return self.path

    def listing(self) -> list[str]:
        return os.listdir(self.path)

    def size(self) -> int | None:
        status = os.stat(self.path)
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def open(self) -> BinaryIO:
        return open(self.path, "rb")

    def read(self, start: int, size: int | None) -> bytes:
        with self.open() as file:
            file.seek(start)
            return file.read(-1 if size is None else size)

    def remove(self) -> None:
        os.unlink(self.path)

    def make_folder(self) -> None:
        if not os.path.isdir(self.path):
            parent = DiskPlace(os.path.dirname(self.path))
            parent.make_folder()
            os.makedirs(self.path, exist_ok=True)
            parent.sync()

    def sync(self) -> None:
        is_folder = os.path.isdir(self.path)
        try:
            descriptor = os.open(self.path, os.O_RDONLY if is_folder else os.O_RDWR)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            # Many file systems cannot sync a folder. A file that cannot be synced is a failure.
            if not (is_folder and error.errno in _NOT_OFFERED | {errno.EBADF}):
                raise

    def publish(self, source: str, *, overwrite: bool) -> None:
        if os.path.isdir(source):
            os.rename(source, self.path)
        elif overwrite:
            os.replace(source, self.path)
        else:
            self._create_from(source)

    def _create_from(self, source: str) -> None:
        """Move a file here unless there is one. A hard link checks and creates in one step."""
        try:
            os.link(source, self.path)
        except (OSError, AttributeError) as error:
            if isinstance(error, OSError) and error.errno not in _NOT_OFFERED | {errno.EMLINK}:
                raise
            # With no hard links there is no exclusive create, so there must be a single writer.
            if os.path.lexists(self.path):
                raise FileExistsError(self.path) from None
            os.rename(source, self.path)
        else:
            with suppress(OSError):
                os.unlink(source)
