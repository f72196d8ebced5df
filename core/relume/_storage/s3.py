"""The requests of S3, and of the stores that imitate it, through s3fs."""

import errno
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import aiohttp
import botocore.exceptions as boto
from botocore.parsers import ResponseParserError

from relume._storage.bucket import STAMP, BucketPlace, Status, refusal
from relume._storage.remote import as_os_errors
from relume._storage.retries import TransientError, retry
from relume._storage.threads import run_in_threads
from relume._storage.upload import RetriedUpload, Upload

_KEYS_PER_DELETE = 1000
_COPIED_PART = 512 << 20
"""One request copies at most 5 GB. With this size, 10,000 parts hold the largest object."""
_COPIES_AT_ONCE = 8
_RECEIPT_FIELDS = ("PartNumber", "ETag", "ChecksumSHA256")
_PASSING_CODES = {"ConditionalRequestConflict", "OperationAborted", "RequestTimeout"}
"""S3 asks for the request again with these, though their status is 400 or 409."""
_BROKEN_CONNECTION = (
    boto.ConnectionError,
    boto.HTTPClientError,
    boto.IncompleteReadError,
    ResponseParserError,
    aiohttp.ClientError,
    ConnectionError,
    TimeoutError,
)


class S3Place(BucketPlace):
    """s3fs follows each look that finds nothing with a second one. These make one request each."""

    @contextmanager
    def _translating(self) -> Iterator[None]:
        with as_os_errors(self):
            try:
                # s3fs's own reads consult its cache, which these requests would leave stale.
                self.fs.invalidate_cache()
                yield
            except boto.SSLError:
                raise
            except _BROKEN_CONNECTION as error:
                raise TransientError(errno.EIO, repr(error)) from error
            except OSError as error:
                if not isinstance(error.__cause__, boto.ClientError):
                    raise
                reply = error.__cause__.response
                code = reply.get("Error", {}).get("Code")
                if code in _PASSING_CODES:
                    raise TransientError(errno.EIO, f"{code}: {error}") from error
                status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
                raise refusal(self, status, f"{code}: {error}") from error

    def call(self, method: str, **arguments: object) -> Any:
        with self._translating():
            return self.fs.call_s3(method, self.fs.req_kw, Bucket=self.bucket, **arguments)

    def create(self, method: str, overwrite: bool, **arguments: object) -> None:
        """Make the request at which the object appears."""

        def send(mode: str) -> None:
            condition = {"IfNoneMatch": "*"} if mode == "create" else {}
            self.fs.call_s3(
                method, self.fs.req_kw, Bucket=self.bucket, Key=self.key, **condition, **arguments
            )

        self._send_once(send, overwrite)

    def upload(self, send: Callable[..., object], *, overwrite: bool) -> None:
        retry(self, lambda: self._send_once(send, overwrite))

    def _send_once(self, send: Callable[..., object], overwrite: bool) -> None:
        try:
            with self._translating():
                send(mode="overwrite" if overwrite else "create")
        except OSError as error:
            if overwrite or error.errno != errno.ENOSYS:
                raise
            # With no conditional write there must be a single writer.
            with suppress(FileNotFoundError):
                self._status()
                raise FileExistsError(errno.EEXIST, f"{self} already exists") from None
            self._send_once(send, overwrite=True)

    def metadata(self, stamp: str) -> dict[str, str]:
        return {**self.fs.s3_additional_kwargs.get("Metadata", {}), STAMP: stamp}

    def clone(self, source: str, size: int) -> None:
        bucket, _, key = source.partition("/")
        origin = {"Bucket": bucket, "Key": key}
        if size <= _COPIED_PART:
            self.call("copy_object", Key=self.key, CopySource=origin)
            return
        parts, receipts = _Multipart(self, secrets.token_hex(16), overwrite=True), {}
        starts = range(0, size, _COPIED_PART)

        def copy_part(start: int) -> None:
            span = range(start, min(size, start + _COPIED_PART))
            receipts[start] = parts.copy(start // _COPIED_PART + 1, origin, span)

        parts.begin()
        try:
            run_in_threads(copy_part, starts, _COPIES_AT_ONCE)
            parts.join([receipts[start] for start in starts])
        finally:
            retry(self, parts.discard)

    def remove_files(self, names: list[str]) -> None:
        super().remove_files(self._remove_in_bulk(names) if len(names) > 1 else names)

    def _remove_in_bulk(self, names: list[str]) -> list[str]:
        """Remove files under this prefix, and give those that must be removed one by one."""
        left: list[str] = []
        for start in range(0, len(names), _KEYS_PER_DELETE):
            batch = names[start : start + _KEYS_PER_DELETE]
            keys = [{"Key": self._prefix + name} for name in batch]
            try:
                reply = self.call("delete_objects", Delete={"Objects": keys, "Quiet": True})
            except OSError:
                # Not every store that imitates S3 has this request.
                return left + names[start:]
            if reply.get("Errors"):
                left += batch
        return left

    def _list_page(self, token: str | None) -> tuple[list[str], str | None]:
        page = {"ContinuationToken": token} if token else {}
        reply = self.call("list_objects_v2", Prefix=self._prefix, Delimiter="/", **page)
        keys = [entry["Key"] for entry in reply.get("Contents", [])]
        keys += [entry["Prefix"] for entry in reply.get("CommonPrefixes", [])]
        return keys, reply["NextContinuationToken"] if reply.get("IsTruncated") else None

    def _status(self) -> Status:
        key, version = self._key_and_version()
        reply = self.call("head_object", Key=key, **({"VersionId": version} if version else {}))
        # Some stores give the names back capitalised.
        metadata = {name.lower(): text for name, text in reply.get("Metadata", {}).items()}
        return Status(int(reply["ContentLength"]), metadata.get(STAMP))

    def _get(self, start: int, size: int | None) -> bytes:
        with self._translating():
            return self._cat(start, size)

    def _put(self, data: bytes, stamp: str, overwrite: bool) -> None:
        self.create("put_object", overwrite, Body=data, Metadata=self.metadata(stamp))

    def _delete(self) -> None:
        self.call("delete_object", Key=self.key)

    def _start_upload(self, size: int, stamp: str, overwrite: bool, resume: bool) -> Upload:
        return RetriedUpload(self, _Multipart(self, stamp, overwrite), size, stamp, resume)


class _Multipart:
    """One multipart upload. It has an ID for as long as it is open."""

    def __init__(self, place: S3Place, stamp: str, overwrite: bool) -> None:
        self._place, self._stamp, self._overwrite = place, stamp, overwrite
        self._id: str | None = None

    def _call(self, method: str, **arguments: object) -> Any:
        return self._place.call(method, Key=self._place.key, **arguments)

    def adopt(self) -> dict[int, tuple[int, Any]] | None:
        key = self._place.key
        try:
            uploads = self._place.call("list_multipart_uploads", Prefix=key).get("Uploads", [])
        except PermissionError:
            return None  # Listing them takes a permission of its own.
        if not (ids := [upload["UploadId"] for upload in uploads if upload["Key"] == key]):
            return None
        self._id = ids.pop()
        for other in ids:
            self._call("abort_multipart_upload", UploadId=other)
        found, page = {}, {"IsTruncated": True, "NextPartNumberMarker": 0}
        while page.get("IsTruncated"):
            after = page["NextPartNumberMarker"]
            page = reply = self._call("list_parts", UploadId=self._id, PartNumberMarker=after)
            for part in reply.get("Parts", []):
                found[part["PartNumber"]] = part["Size"], part
        return found

    def begin(self) -> None:
        metadata = self._place.metadata(self._stamp)
        self._id = self._call("create_multipart_upload", Metadata=metadata)["UploadId"]

    def send(self, number: int, data: bytes) -> Any:
        reply = self._call("upload_part", UploadId=self._id, PartNumber=number, Body=data)
        return reply | {"PartNumber": number}

    def copy(self, number: int, origin: dict[str, str], span: range) -> Any:
        reply = self._call(
            "upload_part_copy",
            UploadId=self._id,
            PartNumber=number,
            CopySource=origin,
            CopySourceRange=f"bytes={span[0]}-{span[-1]}",
        )
        return reply["CopyPartResult"] | {"PartNumber": number}

    def join(self, receipts: list[Any]) -> None:
        parts = [{k: part[k] for k in _RECEIPT_FIELDS if k in part} for part in receipts]
        self._place.create(
            "complete_multipart_upload",
            self._overwrite,
            UploadId=self._id,
            MultipartUpload={"Parts": parts},
        )
        self._id = None

    def discard(self) -> None:
        if self._id is not None:
            with suppress(FileNotFoundError):
                self._call("abort_multipart_upload", UploadId=self._id)
            self._id = None
