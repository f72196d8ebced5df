"""Where S3, and the stores that imitate it, differ from other fsspec stores."""

import errno
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from relume._storage.remote import RemotePlace, as_os_errors

_UPLOAD_ATTEMPTS = 4
_KEYS_PER_DELETE = 1000


def is_s3(fs: Any) -> bool:
    return hasattr(fs, "call_s3")


class S3Place(RemotePlace):
    """One key, or one prefix of keys, in a bucket.

    s3fs follows each look that finds nothing with a second one. These make one request each.
    """

    def listing(self) -> list[str]:
        if not self.path:
            return super().listing()
        prefix = self._prefix
        names: set[str] = set()
        page: dict[str, str] = {}
        while True:
            reply = self._call("list_objects_v2", Prefix=prefix, Delimiter="/", **page)
            keys = [entry["Key"] for entry in reply.get("Contents", [])]
            keys += [entry["Prefix"] for entry in reply.get("CommonPrefixes", [])]
            names.update(key.removeprefix(prefix).rstrip("/") for key in keys)
            if not reply.get("IsTruncated"):
                return list(names - {""})
            page = {"ContinuationToken": reply["NextContinuationToken"]}

    def size(self) -> int | None:
        _, key, version = self.fs.split_path(self.path)
        if not key:
            return None
        chosen = {"VersionId": version} if version else {}
        return int(self._call("head_object", Key=key, **chosen)["ContentLength"])

    def remove_in_bulk(self, names: list[str]) -> list[str]:
        """Remove files under this prefix, and give those that must be removed one by one."""
        left: list[str] = []
        for start in range(0, len(names), _KEYS_PER_DELETE):
            batch = names[start : start + _KEYS_PER_DELETE]
            keys = [{"Key": self._prefix + name} for name in batch]
            try:
                reply = self._call("delete_objects", Delete={"Objects": keys, "Quiet": True})
            except OSError:
                # Not every store that imitates S3 has this request.
                return left + names[start:]
            if reply.get("Errors"):
                left += batch
        return left

    @property
    def _prefix(self) -> str:
        key = self.fs.split_path(self.path)[1]
        return f"{key}/" if key else ""

    def _call(self, method: str, **arguments: object) -> Any:
        with as_os_errors(self):
            # s3fs's own reads consult its cache, which these requests would leave stale.
            self.fs.invalidate_cache()
            bucket = self.fs.split_path(self.path)[0]
            return self.fs.call_s3(method, self.fs.req_kw, Bucket=bucket, **arguments)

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
