"""A place on a disk or in an object store, and the atomic steps that all formats commit with."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, cast

from relume._errors import ExistsError

PathLike = str | os.PathLike[str]

_NOT_OFFERED = {errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EPERM, errno.EACCES, errno.EXDEV}


class Location:
    """A local path or an fsspec URL. `fs` is None for a local one. No name is read as a glob."""

    def __init__(self, path: PathLike | Location) -> None:
        text = str(path) if isinstance(path, Location) else os.fsdecode(path)
        if not text:
            raise ValueError("the path is empty")
        self.fs: Any = None
        if "://" in text:
            import fsspec  # It is slow to import, and most runs never need it.

            fs, text = fsspec.url_to_fs(text)
            self.fs = None if "file" in fs.protocol[:1] else fs
        self.path: str = (
            text.rstrip("/") if self.fs else str(Path(os.path.expanduser(text)).absolute())
        )

    def __str__(self) -> str:
        return str(self.fs.unstrip_protocol(self.path)) if self.fs else self.path

    def __truediv__(self, name: str) -> Location:
        return self._at(f"{self.path}/{name}" if self.fs else os.path.join(self.path, name))

    def _at(self, path: str) -> Location:
        other = copy(self)
        other.__dict__ = {"fs": self.fs, "path": path}
        return other

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def parent(self) -> Location:
        return self._at(os.path.dirname(self.path))

    @cached_property
    def head(self) -> bytes:
        """The first 4 KiB of a file, or nothing for anything else. It is read once."""
        return self.read(0, 4096) if self.size() else b""

    @cached_property
    def names(self) -> list[str]:
        """The result of `listing()`, which is called once."""
        return self.listing()

    def listing(self) -> list[str]:
        """Give the sorted names in a folder, or none for anything else."""
        with suppress(FileNotFoundError, NotADirectoryError):
            if not self.fs:
                return sorted(os.listdir(self.path))
            self.fs.invalidate_cache()
            paths = {path.rstrip("/") for path in self.fs.ls(self.path, detail=False)}
            return sorted(os.path.basename(path) for path in paths - {self.path})
        return []

    def size(self) -> int | None:
        """Give a file's size, or None for anything else."""
        with suppress(FileNotFoundError, NotADirectoryError):
            if not self.fs:
                status = os.stat(self.path)
                return status.st_size if stat.S_ISREG(status.st_mode) else None
            self.fs.invalidate_cache()
            info = self.fs.info(self.path)
            return int(info["size"]) if info["type"] == "file" else None
        return None

    def exists(self) -> bool:
        """Say whether there is a file here, or a folder with something in it."""
        return self.size() is not None or bool(self.listing())

    def open(self) -> BinaryIO:
        return cast(BinaryIO, self.fs.open(self.path, "rb") if self.fs else open(self.path, "rb"))

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        if self.fs:
            span = (
                {} if size is None and not start else {"start": start, "end": size and start + size}
            )
            return bytes(self.fs.cat_file(self.path, **span))
        with self.open() as file:
            file.seek(start)
            return file.read(-1 if size is None else size)

    def remove(self) -> None:
        """Remove a file, if it is there."""
        with suppress(FileNotFoundError):
            (self.fs.rm_file if self.fs else os.unlink)(self.path)

    def make_folder(self) -> None:
        """Create this folder and its parents, durably."""
        if self.fs:
            self.fs.makedirs(self.path, exist_ok=True)
        elif not os.path.isdir(self.path):
            self.parent.make_folder()
            os.makedirs(self.path, exist_ok=True)
            self.parent.sync()

    def sync(self) -> None:
        """Make a local file, or the names in a local folder, survive a loss of power."""
        is_folder = os.path.isdir(self.path)
        try:
            descriptor = os.open(self.path, os.O_RDONLY if is_folder else os.O_RDWR)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if not (is_folder and error.errno in _NOT_OFFERED | {errno.EBADF}):
                raise

    def publish(self, source: str, *, overwrite: bool) -> None:
        """Move a finished and synced local file or folder here, in one atomic step."""
        try:
            if self.fs:
                self.fs.put_file(source, self.path, mode="overwrite" if overwrite else "create")
                return
            if os.path.isdir(source):
                os.rename(source, self.path)
            elif overwrite:
                os.replace(source, self.path)
            else:
                self._link(source)
        except OSError as error:
            taken = (errno.EEXIST, errno.ENOTEMPTY, errno.EISDIR, errno.ENOTDIR)
            if isinstance(error, FileExistsError) or error.errno in taken:
                raise ExistsError(f"{self} already exists; save to another path") from error
            raise
        self.parent.sync()

    def _link(self, source: str) -> None:
        try:
            os.link(source, self.path)
        except OSError as error:
            if error.errno not in _NOT_OFFERED:
                raise
            # With no hard links there is no exclusive create, so there must be a single writer.
            if os.path.lexists(self.path):
                raise FileExistsError(self.path) from None
            os.rename(source, self.path)
        else:
            with suppress(OSError):
                os.unlink(source)

    @contextmanager
    def staged(self, *, overwrite: bool) -> Iterator[str]:
        """Give a local path at which to write a file or a folder, and then publish it here.

        A folder can be published only on a local disk, and never over another.
        """
        self.parent.make_folder()
        scratch = tempfile.mkdtemp(".tmp", ".relume-", None if self.fs else self.parent.path)
        try:
            yield (path := os.path.join(scratch, self.name))
            for written in [*Path(scratch).rglob("*")][::-1]:
                Location(written).sync()
            self.publish(path, overwrite=overwrite)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
