"""A local disk, or a file system that is mounted as one."""

import errno
import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO, TypeVar

from relume._data.errors import UnsupportedError
from relume._storage.mounts import is_removed, refresh

_NOT_OFFERED = {errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EPERM, errno.EACCES, errno.EXDEV}
_STALE_TRIES = 3

T = TypeVar("T")


class DiskPlace:
    """One path on a disk. It holds nothing open, and believes nothing that a mount remembers."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __str__(self) -> str:
        return self.path

    def listing(self) -> list[str]:
        return [name for name in self._afresh(os.listdir) if not is_removed(name)]

    def size(self) -> int | None:
        status = self._afresh(os.stat)
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def open(self) -> BinaryIO:
        return self._afresh(lambda path: open(path, "rb"))

    def read(self, start: int, size: int | None) -> bytes:
        def read(path: str) -> bytes:
            with open(path, "rb") as file:
                file.seek(start)
                return file.read(-1 if size is None else size)

        return self._afresh(read)

    def remove(self) -> None:
        self._afresh(os.unlink)

    def _afresh(self, use: Callable[[str], T]) -> T:
        """Use the path as it is now, and again if another machine replaces or removes it meanwhile.

        A handle that stays stale is a broken mount, which must not pass for an absent file.
        """
        for _ in range(_STALE_TRIES - 1):
            refresh(self.path)
            try:
                return use(self.path)
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
        return use(self.path)

    def make_folder(self) -> None:
        refresh(self.path)
        if not os.path.isdir(self.path):
            parent = DiskPlace(os.path.dirname(self.path))
            parent.make_folder()
            os.makedirs(self.path, exist_ok=True)
            parent.sync()

    def sync(self) -> None:
        is_folder = os.path.isdir(self.path)
        # Only Windows needs the right to write, which a mounted bucket gives for new files alone.
        flags = os.O_RDWR if sys.platform == "win32" and not is_folder else os.O_RDONLY
        try:
            descriptor = os.open(self.path, flags)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            # Many file systems cannot sync a folder. A file that cannot be synced is a failure.
            if not (is_folder and error.errno in _NOT_OFFERED | {errno.EBADF}):
                raise

    def clone(self, source: str, size: int) -> None:
        # A link to a symbolic link would lead elsewhere from another folder.
        if not stat.S_ISREG(DiskPlace(source)._afresh(os.lstat).st_mode):
            raise OSError(errno.EINVAL, f"{source} is not a plain file")
        os.link(source, self.path)
        self.sync()

    def publish(self, source: str, *, overwrite: bool) -> None:
        refresh(self.path)
        moved = _identity(source)
        try:
            self._move_from(source, overwrite=overwrite)
        except (FileExistsError, FileNotFoundError):
            # If the reply to a link or a rename is lost, NFS asks again, and that fails because
            # the first has worked.
            refresh(self.path)
            if moved is None or _identity(self.path) != moved:
                raise
            with suppress(OSError):
                os.unlink(source)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOTSUP):
                raise
            raise UnsupportedError(
                f"the file system of {os.path.dirname(self.path)} cannot rename a file, so no save "
                "to it is atomic; if it is a mounted bucket, save to its s3:// or gs:// URL"
            ) from error

    def _move_from(self, source: str, *, overwrite: bool) -> None:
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


def _identity(path: str) -> tuple[int, int, int] | None:
    """Give what tells a file from any other, and stays the same when it is moved."""
    with suppress(OSError):
        status = os.lstat(path)
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None
