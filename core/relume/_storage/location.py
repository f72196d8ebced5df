"""A place on a disk or in an object store, and the atomic steps that all formats commit with."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from copy import copy
from pathlib import Path
from typing import Any, BinaryIO

from relume._data.errors import ExistsError
from relume._storage.clients import connect, is_s3, place_in
from relume._storage.disk import DiskPlace
from relume._storage.mounts import explaining_buckets
from relume._storage.remote import RemotePlace, as_os_errors
from relume._storage.upload import Upload

_HEAD_BYTES = 4096
_TAKEN = {errno.EEXIST, errno.ENOTEMPTY, errno.EISDIR, errno.ENOTDIR}


class Location:
    """A local path or an fsspec URL, with the same methods for both.

    `location / name` gives a place inside a folder. No name is read as a glob.
    """

    fs: Any
    """The fsspec file system, or None for a local path."""
    path: str
    """The absolute local path, or the path inside `fs`."""
    # Cached by hand: on Python 3.11 cached_property holds one lock for all instances during I/O.
    _head: bytes | None = None
    _names: list[str] | None = None

    def __init__(self, path: PathLike) -> None:
        if isinstance(path, Location):
            self.fs, self.path = path.fs, path.path
            return
        if not (text := os.fsdecode(path)):
            raise ValueError("the path is empty")
        self.fs, text = connect(text) if "://" in text else (None, text)
        self.path = text.rstrip("/") if self.fs else str(Path(os.path.expanduser(text)).absolute())

    def __str__(self) -> str:
        return str(self._place)

    def __truediv__(self, name: str) -> Location:
        return self._at(f"{self.path}/{name}" if self.fs else os.path.join(self.path, name))

    def _at(self, path: str) -> Location:
        other = copy(self)
        other.__dict__ = {"fs": self.fs, "path": path}
        return other

    @property
    def _place(self) -> DiskPlace | RemotePlace:
        return self._remote_place if self.fs else DiskPlace(self.path)

    @property
    def _remote_place(self) -> RemotePlace:
        return place_in(self.fs, self.path)

    @property
    def name(self) -> str:
        """The last part of the path."""
        return os.path.basename(self.path)

    @property
    def parent(self) -> Location:
        """The folder that holds this place."""
        return self._at(os.path.dirname(self.path))

    @property
    def is_s3(self) -> bool:
        """Whether it is in S3, or in a store that speaks its protocol."""
        return is_s3(self.fs)

    @contextmanager
    def store(self) -> Iterator[Any]:
        """Give `fs`, and raise whatever goes wrong with it as an OSError."""
        with as_os_errors(self):
            yield self.fs

    @property
    def head(self) -> bytes:
        """The first 4 KiB of a file, or nothing for anything else. It is read once."""
        if self._head is None:
            self._head = self.read(0, _HEAD_BYTES) if self.size() else b""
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
            return sorted(self._place.listing())
        return []

    def size(self) -> int | None:
        """Give a file's size, or None for anything else."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return self._place.size()
        return None

    def exists(self) -> bool:
        """Say whether there is a file here, or a folder with something in it."""
        return self.size() is not None or bool(self.listing())

    def open(self) -> BinaryIO:
        """Open a file for reading, as a stream that can seek."""
        return self._place.open()

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        """Give a file's bytes from `start` on: `size` of them, or all the rest."""
        return self._place.read(start, size)

    def remove(self) -> None:
        """Remove a file, if it is there."""
        with suppress(FileNotFoundError):
            self._place.remove()

    def remove_files(self, names: Iterable[str]) -> None:
        """Remove these files of a folder, in any order, and in few requests where that can be."""
        if self.fs:
            self._remote_place.remove_files(list(names))
            return
        for name in names:
            (self / name).remove()

    def remove_if_empty(self) -> None:
        """Remove a folder that holds nothing, if that can be done. A bucket is never removed."""
        with suppress(OSError):
            if self.fs:
                self._remote_place.remove_if_empty()
            else:
                os.rmdir(self.path)

    def make_folder(self) -> None:
        """Create this folder and its parents, durably."""
        self._place.make_folder()

    def sync(self) -> None:
        """Make a local file, or the names in a local folder, survive a loss of power."""
        DiskPlace(self.path).sync()

    def publish(self, source: str, *, overwrite: bool) -> None:
        """Move a finished and synced local file or folder here, in one atomic step."""
        try:
            self._place.publish(source, overwrite=overwrite)
        except OSError as error:
            if isinstance(error, FileExistsError) or error.errno in _TAKEN:
                raise ExistsError(f"{self} already exists; save to another path") from error
            raise
        if not self.fs:
            self.parent.sync()

    def upload(self, send: Callable[..., object], *, overwrite: bool) -> None:
        """Call an fsspec method that takes `mode`. Raise FileExistsError if the place is taken."""
        self._remote_place.upload(send, overwrite=overwrite)

    def put(
        self, data: bytes, *, overwrite: bool, before_retry: Callable[[], None] | None = None
    ) -> None:
        """Write an object of a store in one step. Raise FileExistsError if the place is taken.

        `before_retry` may raise, to keep a write that has failed from being sent again.
        """
        self._remote_place.write(data, overwrite, before_retry or (lambda: None))

    def clone(self, source: Location, size: int) -> bool:
        """Make this new file of another of that size, with no bytes passing through the process.

        It is a hard link on a disk, and the server's own copy in a store. The answer is no where
        neither is offered, or if it fails.
        """
        try:
            self._place.clone(source.path, size)
        except OSError:
            return False
        return True

    def start_upload(self, size: int, *, resume: bool = False) -> Upload | None:
        """Begin a large object in parts. Give None if it is small, or its store takes no parts.

        With `resume`, the parts that an unfinished upload has left are taken on trust.
        """
        return self._remote_place.start_upload(size, overwrite=True, resume=resume)

    @contextmanager
    def staged(self, *, overwrite: bool) -> Iterator[str]:
        """Give a local path at which to write a file or a folder, and then publish it here.

        A folder can be published only on a local disk, and never over another.
        """
        self.parent.make_folder()
        beside = None if self.fs else self.parent.path
        scratch = tempfile.mkdtemp(suffix=".tmp", prefix=".relume-", dir=beside)
        try:
            path = os.path.join(scratch, self.name)
            with nullcontext() if self.fs else explaining_buckets(self.path):
                yield path
            # A folder is synced after what it holds.
            for written in reversed(list(Path(scratch).rglob("*"))):
                Location(written).sync()
            self.publish(path, overwrite=overwrite)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


PathLike = str | os.PathLike[str] | Location


def is_link(location: Location) -> bool:
    """Say whether this is a symbolic link, which leads to something that belongs elsewhere."""
    return not location.fs and os.path.islink(location.path)
