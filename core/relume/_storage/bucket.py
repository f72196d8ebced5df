"""What S3, Cloud Storage and Azure have in common. A subclass has one store's requests."""

import errno
import os
import secrets
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

from relume._storage.disk import DiskPlace
from relume._storage.remote import RemotePlace
from relume._storage.retries import TransientError, is_passing, retry
from relume._storage.threads import run_in_threads
from relume._storage.upload import Upload, part_size

STAMP = "relume"
"""The name, in an object's metadata, of a random text that tells one write from any other."""
_PARTS_AT_ONCE = 4
_REMOVALS_AT_ONCE = 8
_ERROR_NUMBERS: dict[int, int] = {
    HTTPStatus.UNAUTHORIZED: errno.EACCES,
    HTTPStatus.FORBIDDEN: errno.EACCES,
    HTTPStatus.NOT_FOUND: errno.ENOENT,
    HTTPStatus.PRECONDITION_FAILED: errno.EEXIST,
    HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE: errno.ERANGE,
    HTTPStatus.NOT_IMPLEMENTED: errno.ENOSYS,
}


class Status(NamedTuple):
    """What a store says of an object. A folder's marker has no size."""

    size: int | None
    stamp: str | None


def refusal(where: object, status: int, text: str) -> OSError:
    """Give the error for a store's reply."""
    message = f"the store answered {status} for {where}: {text[:300]!a}"
    if is_passing(status):
        return TransientError(errno.EIO, message)
    return OSError(_ERROR_NUMBERS.get(status, errno.EIO), message)


class BucketPlace(RemotePlace):
    """One key, or one prefix of keys, in a bucket. It retries requests, and creates no bucket."""

    @property
    def bucket(self) -> str:
        return self.path.partition("/")[0]

    @property
    def key(self) -> str:
        return self._key_and_version()[0]

    def _key_and_version(self) -> tuple[str, str | None]:
        if self.fs.version_aware:
            _, key, version = self.fs.split_path(self.path)
            return key, version
        return self.path.partition("/")[2], None

    @property
    def _prefix(self) -> str:
        return f"{self.key}/" if self.key else ""

    def listing(self) -> list[str]:
        if not self.path:
            return super().listing()
        names: set[str] = set()
        token = None
        while True:
            keys, token = retry(self, partial(self._list_page, token))
            names.update(key.removeprefix(self._prefix).rstrip("/") for key in keys)
            if not token:
                return list(names - {""})

    def size(self) -> int | None:
        return retry(self, self._status).size if self.key else None

    def has_stamp(self, stamp: str) -> bool:
        with suppress(FileNotFoundError):
            return retry(self, self._status).stamp == stamp
        return False

    def read(self, start: int, size: int | None) -> bytes:
        try:
            return b"" if size == 0 else retry(self, partial(self._get, start, size))
        except OSError as error:
            if error.errno != errno.ERANGE:
                raise
            return b""

    def remove(self) -> None:
        if not self.key:
            raise FileNotFoundError(errno.ENOENT, "No such object", str(self))
        retry(self, self._delete)

    def remove_files(self, names: list[str]) -> None:
        run_in_threads(self._remove_file, names, _REMOVALS_AT_ONCE)

    def make_folder(self) -> None:
        """There are no folders, and a mistyped bucket must not be created."""

    def remove_if_empty(self) -> None:
        """A prefix goes with its last key."""

    def write(self, data: bytes, overwrite: bool, before_retry: Callable[[], None]) -> None:
        stamp = secrets.token_hex(16)
        send = partial(self._put, data, stamp, overwrite)
        self.conclude(send, partial(self.has_stamp, stamp), before_retry)

    def start_upload(self, size: int, *, overwrite: bool, resume: bool) -> Upload | None:
        if size <= part_size(size):
            return None
        return self._start_upload(size, secrets.token_hex(16), overwrite, resume)

    def publish(self, source: str, *, overwrite: bool) -> None:
        file, size = DiskPlace(source), os.path.getsize(source)
        upload = self.start_upload(size, overwrite=overwrite, resume=False)
        if upload is None:
            self.write(file.read(0, None), overwrite, lambda: None)
            return
        with closing(upload):
            run_in_threads(
                lambda start: upload.send(start, file.read(start, upload.part_size)),
                upload.missing(),
                _PARTS_AT_ONCE,
            )
            upload.finish()

    def conclude(
        self,
        send: Callable[[], None],
        is_done: Callable[[], bool],
        before_retry: Callable[[], None] = lambda: None,
    ) -> None:
        """Send the request that makes the object appear, whose reply may get lost."""

        def resend() -> None:
            if not is_done():
                before_retry()
                send()

        try:
            retry(self, send, resend)
        except OSError:
            # A repeat, which may be the client's own, finds the name taken or the parts gone.
            if not is_done():
                raise

    def _list_page(self, token: str | None) -> tuple[list[str], str | None]:
        """Give keys and prefixes one level under this prefix, and the token of the next page."""
        raise NotImplementedError

    def _status(self) -> Status:
        raise NotImplementedError

    def _get(self, start: int, size: int | None) -> bytes:
        raise NotImplementedError

    def _put(self, data: bytes, stamp: str, overwrite: bool) -> None:
        raise NotImplementedError

    def _delete(self) -> None:
        raise NotImplementedError

    def _start_upload(self, size: int, stamp: str, overwrite: bool, resume: bool) -> Upload:
        raise NotImplementedError
