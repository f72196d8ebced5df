"""Any store that fsspec reaches."""

import errno
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO

from relume._storage.remote_file import RemoteFile
from relume._storage.upload import Upload

_READ_AHEAD = 1 << 20


@contextmanager
def as_os_errors(where: object) -> Iterator[None]:
    """Each client has exceptions of its own, and none of them may pass for damage or absence."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__
        if isinstance(error, FileNotFoundError) and _is_outage(cause):
            raise OSError(errno.EIO, f"{where} could not be reached: {cause!r}") from error
        if isinstance(error, OSError):
            raise
        raise OSError(errno.EIO, f"the store of {where} failed: {error!r}") from error


def _is_outage(cause: BaseException | None) -> bool:
    """Some clients report any failed request as a missing file, with the truth as its cause."""
    return isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError)


class RemotePlace:
    """One path in an fsspec file system. It trusts no cached listing, and raises only OSError."""

    def __init__(self, fs: Any, path: str) -> None:
        self.fs, self.path = fs, path

    def __str__(self) -> str:
        return str(self.fs.unstrip_protocol(self.path))

    def listing(self) -> list[str]:
        with as_os_errors(self):
            self.fs.invalidate_cache()
            paths = {path.rstrip("/") for path in self.fs.ls(self.path, detail=False)}
        return [os.path.basename(path) for path in paths - {self.path}]

    def size(self) -> int | None:
        with as_os_errors(self):
            self.fs.invalidate_cache()
            info = self.fs.info(self.path)
        return int(info["size"]) if info["type"] == "file" else None

    def open(self) -> BinaryIO:
        if (size := self.size()) is None:
            raise FileNotFoundError(errno.ENOENT, "No such object", str(self))
        return io.BufferedReader(RemoteFile(self.read, size), _READ_AHEAD)

    def read(self, start: int, size: int | None) -> bytes:
        with as_os_errors(self):
            return b"" if size == 0 else self._cat(start, size)

    def _cat(self, start: int, size: int | None) -> bytes:
        if size is not None:
            span = {"start": start, "end": start + size}
        else:
            span = {"start": start} if start else {}
        return bytes(self.fs.cat_file(self.path, **span))

    def remove(self) -> None:
        with as_os_errors(self):
            self.fs.rm_file(self.path)

    def remove_files(self, names: list[str]) -> None:
        for name in names:
            self._remove_file(name)

    def _remove_file(self, name: str) -> None:
        with suppress(FileNotFoundError):
            type(self)(self.fs, f"{self.path}/{name}").remove()

    def make_folder(self) -> None:
        with as_os_errors(self):
            self.fs.makedirs(self.path, exist_ok=True)

    def remove_if_empty(self) -> None:
        if not self.listing():
            with as_os_errors(self):
                self.fs.rmdir(self.path)

    def write(self, data: bytes, overwrite: bool, before_retry: Callable[[], None]) -> None:
        self.upload(partial(self.fs.pipe_file, self.path, data), overwrite=overwrite)

    def start_upload(self, size: int, *, overwrite: bool, resume: bool) -> Upload | None:
        return None

    def clone(self, source: str, size: int) -> None:
        """It is tried only once, since the caller can always write the bytes instead."""
        raise OSError(errno.ENOSYS, f"the store of {self} makes no copies")

    def publish(self, source: str, *, overwrite: bool) -> None:
        self.upload(partial(self.fs.put_file, source, self.path), overwrite=overwrite)

    def upload(self, send: Callable[..., object], *, overwrite: bool) -> None:
        with as_os_errors(self):
            send(mode="overwrite" if overwrite else "create")
