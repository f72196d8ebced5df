"""A place on a disk or in an object store, and the atomic steps that all formats commit with."""

from __future__ import annotations

import errno
import io
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, BinaryIO

from relume._data.errors import ExistsError, UnsupportedError
from relume._storage.remote_file import RemoteFile

_NOT_OFFERED = {errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EPERM, errno.EACCES, errno.EXDEV}
_READ_AHEAD = 1 << 20
_UPLOAD_ATTEMPTS = 4


class Location:
    """A local path or an fsspec URL. `fs` is None for a local one. No name is read as a glob."""

    fs: Any
    path: str
    # Cached by hand: on Python 3.11 cached_property holds one lock for all instances during I/O.
    _head: bytes | None = None
    _names: list[str] | None = None

    def __init__(self, path: PathLike) -> None:
        if isinstance(path, Location):
            self.fs, self.path = path.fs, path.path
            return
        if not (text := os.fsdecode(path)):
            raise ValueError("the path is empty")
        self.fs, text = _connect(text) if "://" in text else (None, text)
        self.path = text.rstrip("/") if self.fs else str(Path(os.path.expanduser(text)).absolute())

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

    @property
    def is_s3(self) -> bool:
        return hasattr(self.fs, "call_s3")

    @contextmanager
    def store(self) -> Iterator[Any]:
        """Give `fs`, and raise whatever goes wrong with it as an OSError.

        Each client has exceptions of its own, and none of them may pass for damage or absence.
        """
        try:
            yield self.fs
        except Exception as error:
            cause = error.__cause__
            if isinstance(error, FileNotFoundError) and _is_outage(cause):
                raise OSError(errno.EIO, f"{self} could not be reached: {cause!r}") from error
            if isinstance(error, OSError):
                raise
            raise OSError(errno.EIO, f"the store of {self} failed: {error!r}") from error

    @property
    def head(self) -> bytes:
        """The first 4 KiB of a file, or nothing for anything else. It is read once."""
        if self._head is None:
            self._head = self.read(0, 4096) if self.size() else b""
        return self._head

    @property
    def names(self) -> list[str]:
        """The result of `listing()`, which is called once."""
        if self._names is None:
            self._names = self.listing()
        return self._names

    def listing(self) -> list[str]:
        """Give the sorted names in a folder, or none for anything else."""
        with suppress(FileNotFoundError, NotADirectoryError):
            if not self.fs:
                return sorted(os.listdir(self.path))
            with self.store() as fs:
                fs.invalidate_cache()
                paths = {path.rstrip("/") for path in fs.ls(self.path, detail=False)}
            return sorted(os.path.basename(path) for path in paths - {self.path})
        return []

    def size(self) -> int | None:
        """Give a file's size, or None for anything else."""
        with suppress(FileNotFoundError, NotADirectoryError):
            if not self.fs:
                status = os.stat(self.path)
                return status.st_size if stat.S_ISREG(status.st_mode) else None
            with self.store() as fs:
                fs.invalidate_cache()
                info = fs.info(self.path)
            return int(info["size"]) if info["type"] == "file" else None
        return None

    def exists(self) -> bool:
        """Say whether there is a file here, or a folder with something in it."""
        return self.size() is not None or bool(self.listing())

    def open(self) -> BinaryIO:
        if self.fs:
            return io.BufferedReader(RemoteFile(self), _READ_AHEAD)
        return open(self.path, "rb")

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        if self.fs:
            span = {"start": start} if start else {}
            span |= {} if size is None else {"start": start, "end": start + size}
            with self.store() as fs:
                return bytes(fs.cat_file(self.path, **span)) if size != 0 else b""
        with self.open() as file:
            file.seek(start)
            return file.read(-1 if size is None else size)

    def remove(self) -> None:
        """Remove a file, if it is there."""
        with suppress(FileNotFoundError):
            if self.fs:
                with self.store() as fs:
                    fs.rm_file(self.path)
            else:
                os.unlink(self.path)

    def make_folder(self) -> None:
        """Create this folder and its parents, durably."""
        if self.fs:
            # S3 has no folders, and a mistyped bucket must not be created.
            if not self.is_s3:
                with self.store() as fs:
                    fs.makedirs(self.path, exist_ok=True)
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
                self.upload(partial(self.fs.put_file, source, self.path), overwrite=overwrite)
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

    def upload(self, send: Callable[..., object], *, overwrite: bool) -> None:
        """Call an fsspec method that takes `mode`. Raise FileExistsError if the place is taken."""
        mode = "overwrite" if overwrite else "create"
        for attempts_left in range(_UPLOAD_ATTEMPTS)[::-1]:
            try:
                with self.store():
                    send(mode=mode)
                return
            except OSError as error:
                reply = getattr(error.__cause__, "response", {}) if self.is_s3 else {}
                status = (reply or {}).get("ResponseMetadata", {}).get("HTTPStatusCode")
                if status == HTTPStatus.PRECONDITION_FAILED:
                    raise FileExistsError(errno.EEXIST, f"{self} already exists") from error
                if status == HTTPStatus.NOT_IMPLEMENTED and mode == "create" and attempts_left:
                    # With no conditional write there must be a single writer.
                    if self.size() is not None:
                        raise FileExistsError(errno.EEXIST, f"{self} already exists") from None
                    mode = "overwrite"
                # S3 answers Conflict to one of two writes that cross, and asks for it again.
                elif status != HTTPStatus.CONFLICT or not attempts_left:
                    raise

    def _link(self, source: str) -> None:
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


PathLike = str | os.PathLike[str] | Location


def _connect(url: str) -> tuple[Any, str]:
    import fsspec  # It is slow to import, and most runs never need it.

    try:
        fs, path = fsspec.url_to_fs(url)
    except (ImportError, ValueError) as error:
        remedy = "; install relume[s3]" * (url.startswith("s3") and isinstance(error, ImportError))
        raise UnsupportedError(
            f"cannot use {url.partition('://')[0]}://: {error}{remedy}"
        ) from error
    return None if "file" in fs.protocol[:1] else fs, path


def _is_outage(cause: BaseException | None) -> bool:
    """Some clients report any failed request as a missing file, with the truth as its cause."""
    return isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError)
