"""The requests of Azure Blob Storage, through the service client that adlfs has set up."""

import errno
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import aiohttp
from azure.core import MatchConditions
from azure.core import exceptions as azure
from fsspec.asyn import sync

from relume._storage.bucket import STAMP, BucketPlace, Status, refusal
from relume._storage.remote import as_os_errors
from relume._storage.retries import TransientError, retry
from relume._storage.upload import RetriedUpload, Upload

_TIMEOUTS = ("timeout", "connection_timeout", "read_timeout")
_COPY_SECONDS, _COPY_PAUSE = 60.0, 0.25
"""Within an account a copy is mostly done at once, but the service may queue it for days."""
_BLOCK_ID = re.compile(r"([0-9a-f]{32})-([0-9]{5})")
"""An upload's stamp and a part's number. All the IDs of one blob must have the same length."""
_BROKEN_CONNECTION = (
    azure.ServiceRequestError,
    azure.ServiceResponseError,
    azure.IncompleteReadError,
    aiohttp.ClientError,
    ConnectionError,
    TimeoutError,
)


class AzurePlace(BucketPlace):
    """A blob or a prefix. In an account with a hierarchical namespace, a folder is a blob too."""

    def __str__(self) -> str:
        return f"az://{self.path}"

    def call(self, request: Callable[..., Awaitable[Any]], *arguments: Any, **options: Any) -> Any:
        """Make one request. The library's own retries would pause for 15 seconds and more."""
        configured = self.fs.storage_options
        options |= {name: configured[name] for name in _TIMEOUTS if configured.get(name)}

        async def send() -> Any:
            return await request(*arguments, retry_total=0, **options)

        with as_os_errors(self):
            try:
                return sync(self.fs.loop, send)
            except _BROKEN_CONNECTION as error:
                if isinstance(getattr(error, "inner_exception", None), aiohttp.ClientSSLError):
                    raise
                raise TransientError(errno.EIO, repr(error)) from error
            except azure.HttpResponseError as error:
                raise self._refusal(error) from error

    def _refusal(self, error: Any) -> OSError:
        if getattr(error, "error_code", None) == "BlobAlreadyExists":
            return FileExistsError(errno.EEXIST, f"{self} already exists")
        if isinstance(error, azure.ClientAuthenticationError) and not error.status_code:
            return PermissionError(errno.EACCES, f"no credentials for {self}: {error.message}")
        # A body that breaks off is reported with no status, or with that of its good start.
        if (error.status_code or 0) < 300:
            return TransientError(errno.EIO, repr(error))
        return refusal(self, error.status_code, error.message)

    @property
    def blob(self) -> Any:
        with as_os_errors(self):
            return self.fs.service_client.get_blob_client(self.bucket, self.key)

    def clone(self, source: str, size: int) -> None:
        copy = self.call(self.blob.start_copy_from_url, AzurePlace(self.fs, source).blob.url)
        status, deadline = copy["copy_status"], time.monotonic() + _COPY_SECONDS
        try:
            while status == "pending" and time.monotonic() < deadline:
                time.sleep(_COPY_PAUSE)
                status = self.call(self.blob.get_blob_properties).copy.status
        finally:
            # A blob takes no write while a copy to it is pending.
            if status == "pending":
                retry(self, lambda: self.call(self.blob.abort_copy, copy["copy_id"]))
        if status != "success":
            raise OSError(errno.EIO, f"the copy to {self} ended as {status!r}")

    def remove_if_empty(self) -> None:
        # The service refuses to delete a folder that holds anything.
        if self.key and retry(self, self._status).size is None:
            self.remove()

    def _list_page(self, token: str | None) -> tuple[list[str], str | None]:
        async def page(**options: Any) -> tuple[list[str], str | None]:
            container = self.fs.service_client.get_container_client(self.bucket)
            pages = container.walk_blobs(self._prefix or None, **options).by_page(token)
            return [entry.name async for entry in await anext(pages)], pages.continuation_token

        found: tuple[list[str], str | None] = self.call(page)
        return found

    def _status(self) -> Status:
        blob = self.call(self.blob.get_blob_properties, version_id=self._key_and_version()[1])
        metadata = {name.lower(): text for name, text in (blob.metadata or {}).items()}
        is_folder = "true" in (metadata.get("hdi_isfolder"), metadata.get("is_directory"))
        return Status(None if is_folder else blob.size, metadata.get(STAMP))

    def _get(self, start: int, size: int | None) -> bytes:
        async def download(**options: Any) -> Any:
            return await (await self.blob.download_blob(start, size, **options)).readall()

        if not self.key:
            raise FileNotFoundError(errno.ENOENT, "No such object", str(self))
        return bytes(self.call(download, version_id=self._key_and_version()[1]))

    def _put(self, data: bytes, stamp: str, overwrite: bool) -> None:
        self.call(self.blob.upload_blob, data, overwrite=overwrite, metadata={STAMP: stamp})

    def _delete(self) -> None:
        self.call(self.blob.delete_blob)

    def _start_upload(self, size: int, stamp: str, overwrite: bool, resume: bool) -> Upload:
        return RetriedUpload(self, _Blocks(self, stamp, overwrite), size, stamp, resume)


class _Blocks:
    """The uncommitted blocks of one upload. Their IDs keep them apart from any other writer's."""

    def __init__(self, place: AzurePlace, stamp: str, overwrite: bool) -> None:
        self._place, self._stamp, self._overwrite = place, stamp, overwrite

    def adopt(self) -> dict[int, tuple[int, Any]] | None:
        uploads: dict[str, dict[int, tuple[int, Any]]] = {}
        with suppress(FileNotFoundError):
            for block in self._place.call(self._place.blob.get_block_list, "uncommitted")[1]:
                if match := _BLOCK_ID.fullmatch(block.id):
                    uploads.setdefault(match[1], {})[int(match[2])] = block.size, block.id
        if not uploads:
            return None
        self._stamp = max(uploads, key=lambda stamp: len(uploads[stamp]))
        return uploads[self._stamp]

    def begin(self) -> None:
        """The first block begins it."""

    def send(self, number: int, data: bytes) -> str:
        block = f"{self._stamp}-{number:05}"
        self._place.call(self._place.blob.stage_block, block, data)
        return block

    def join(self, receipts: list[Any]) -> None:
        condition = {} if self._overwrite else {"match_condition": MatchConditions.IfMissing}
        self._place.call(
            self._place.blob.commit_block_list, receipts, metadata={STAMP: self._stamp}, **condition
        )

    def discard(self) -> None:
        """No request does that. The service drops uncommitted blocks after a week."""
