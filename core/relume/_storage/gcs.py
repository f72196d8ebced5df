"""The requests of Google Cloud Storage, with the session and the credentials of gcsfs.

gcsfs's own calls pause for half a minute before they give up, and hide a reply's status.
"""

import errno
import io
import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import quote

import aiohttp
from fsspec.asyn import sync
from google.auth.exceptions import GoogleAuthError, TransportError

from relume._storage.bucket import STAMP, BucketPlace, Status, refusal
from relume._storage.gcs_parts import Composite, Multipart
from relume._storage.remote import as_os_errors
from relume._storage.retries import TransientError
from relume._storage.upload import RetriedUpload, Upload

_OCTETS = "application/octet-stream"
_JSON = "application/json"
_SILENCE_SECONDS = 300.0
"""gcsfs sets no limit unless it is told to, so a dead connection would hold a save for good."""


class Reply(NamedTuple):
    """A whole reply."""

    status: int
    headers: Mapping[str, str]
    body: bytes


class GcsPlace(BucketPlace):
    """An object or a prefix. All but multipart uploads go through the JSON API."""

    def request(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
        data: bytes | None = None,
    ) -> Reply:
        """Make one request. `path` follows the endpoint, and a None in `query` is left out."""
        fs, sent = self.fs, dict(headers or {})
        url = fs.base.removesuffix("storage/v1/") + path
        payer = fs.project if fs.requester_pays is True else fs.requester_pays or None
        fields = {**(query or {}), "userProject": payer}
        params = {name: str(value) for name, value in fields.items() if value is not None}
        limits = fs.requests_timeout or aiohttp.ClientTimeout(
            sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS
        )

        async def send() -> Reply:
            session = await fs._set_session()  # fsspec documents this name for async clients.
            body = io.BytesIO(data) if data else None
            async with session.request(
                method, url, params=params, headers=sent, data=body, timeout=limits
            ) as response:
                return Reply(response.status, response.headers, await response.read())

        with as_os_errors(self):
            try:
                fs.credentials.apply(sent)
                reply: Reply = sync(fs.loop, send)
            except (aiohttp.ClientSSLError, aiohttp.InvalidURL):
                raise
            except (aiohttp.ClientError, ConnectionError, TimeoutError, TransportError) as error:
                raise TransientError(errno.EIO, f"{type(error).__name__}: {error}") from error
            except GoogleAuthError as error:
                kind = TransientError if error.retryable else PermissionError
                raise kind(errno.EACCES, f"no credentials for {self}: {error}") from error
        if reply.status >= HTTPStatus.MULTIPLE_CHOICES:
            raise refusal(self, reply.status, " ".join(reply.body.decode(errors="replace").split()))
        return reply

    def object_path(self, key: str) -> str:
        return f"storage/v1/b/{self.bucket}/o/{quote(key, safe='')}"

    def clone(self, source: str, size: int) -> None:
        origin = self.object_path(source.partition("/")[2])
        path = f"{origin}/rewriteTo/{self.object_path(self.key).removeprefix('storage/v1/')}"
        progress: dict[str, Any] = {}
        # A large object may take several requests, each going on from the one before.
        while not progress.get("done"):
            query = {"rewriteToken": progress.get("rewriteToken")}
            with as_os_errors(self):
                reply = self.request("POST", path, query, {"Content-Type": _JSON}, b"{}")
                progress = json.loads(reply.body)
            if not (progress.get("done") or progress.get("rewriteToken")):
                raise OSError(errno.EIO, f"the store of {self} did not finish a copy")

    def _json(self, path: str, query: Mapping[str, object]) -> Any:
        with as_os_errors(self):
            return json.loads(self.request("GET", path, query).body)

    def _list_page(self, token: str | None) -> tuple[list[str], str | None]:
        query = {
            "prefix": self._prefix or None,
            "delimiter": "/",
            "pageToken": token,
            "fields": "items(name),prefixes,nextPageToken",
        }
        page = self._json(f"storage/v1/b/{self.bucket}/o", query)
        keys = [item["name"] for item in page.get("items", [])] + page.get("prefixes", [])
        return keys, page.get("nextPageToken")

    def _status(self) -> Status:
        key, generation = self._key_and_version()
        found = self._json(self.object_path(key), {"generation": generation})
        return Status(int(found["size"]), (found.get("metadata") or {}).get(STAMP))

    def _get(self, start: int, size: int | None) -> bytes:
        key, generation = self._key_and_version()
        last = "" if size is None else start + size - 1
        headers = {"Range": f"bytes={start}-{last}"} if start or size else {}
        query = {"alt": "media", "generation": generation}
        reply = self.request("GET", f"download/{self.object_path(key)}", query, headers)
        if reply.status == HTTPStatus.PARTIAL_CONTENT:
            return reply.body
        # An object that is stored compressed comes whole, whatever the range.
        return reply.body[start:][:size]

    def _put(self, data: bytes, stamp: str, overwrite: bool) -> None:
        about = json.dumps({"name": self.key, "metadata": {STAMP: stamp}})
        # The stamp is random, so it also serves as a boundary that the data does not hold.
        head = (
            f"--{stamp}\r\nContent-Type: application/json; charset=UTF-8\r\n\r\n{about}\r\n"
            f"--{stamp}\r\nContent-Type: {_OCTETS}\r\n\r\n"
        )
        self.request(
            "POST",
            f"upload/storage/v1/b/{self.bucket}/o",
            {"uploadType": "multipart", "ifGenerationMatch": None if overwrite else 0},
            {"Content-Type": f"multipart/related; boundary={stamp}"},
            b"".join([head.encode(), data, f"\r\n--{stamp}--".encode()]),
        )

    def _delete(self) -> None:
        self.request("DELETE", self.object_path(self.key))

    def _start_upload(self, size: int, stamp: str, overwrite: bool, resume: bool) -> Upload:
        # A multipart upload leaves no temporary objects, but it takes no precondition.
        if overwrite:
            try:
                return RetriedUpload(self, Multipart(self, stamp), size, stamp, resume)
            except OSError as error:
                # It needs permissions of its own, and not every endpoint serves the XML API.
                if isinstance(error, TimeoutError):
                    raise
        return RetriedUpload(self, Composite(self, stamp, overwrite), size, stamp, resume)
