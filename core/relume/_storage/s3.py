"""Where S3, and the stores that imitate it, differ from other fsspec stores."""

import errno
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from relume._storage.remote import RemotePlace

_UPLOAD_ATTEMPTS = 4


def is_s3(fs: Any) -> bool:
    return hasattr(fs, "call_s3")


class S3Place(RemotePlace):
    """One key, or one prefix of keys, in a bucket."""

    def make_folder(self) -> None:
        """S3 has no folders, and a mistyped bucket must not be created."""

    def upload(self, send: Callable[..., object], *, overwrite: bool) -> None:
        for attempt in range(1, _UPLOAD_ATTEMPTS + 1):
            try:
                super().upload(send, overwrite=overwrite)
                return
            except OSError as error:
                status = _http_status(error)
                if status == HTTPStatus.PRECONDITION_FAILED:
                    raise self._taken() from error
                if attempt == _UPLOAD_ATTEMPTS:
                    raise
                if status == HTTPStatus.NOT_IMPLEMENTED and not overwrite:
                    # With no conditional write there must be a single writer.
                    self._refuse_if_taken()
                    overwrite = True
                # S3 answers Conflict to one of two writes that cross, and asks for it again.
                elif status != HTTPStatus.CONFLICT:
                    raise

    def _refuse_if_taken(self) -> None:
        with suppress(FileNotFoundError):
            if self.size() is not None:
                raise self._taken() from None

    def _taken(self) -> FileExistsError:
        return FileExistsError(errno.EEXIST, f"{self} already exists")


def _http_status(error: OSError) -> int | None:
    reply = getattr(error.__cause__, "response", None) or {}
    status: int | None = reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status
