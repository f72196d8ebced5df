"""The two ways in which Cloud Storage makes one object of parts that went up side by side."""

import errno
import json
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Protocol
from urllib.parse import quote
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from relume._storage.bucket import STAMP
from relume._storage.retries import retry
from relume._storage.threads import run_in_threads

_SOURCES_PER_COMPOSE = 32
_REMOVALS_AT_ONCE = 8
_OCTETS = {"Content-Type": "application/octet-stream"}


class _Place(Protocol):
    """The object to be made."""

    @property
    def bucket(self) -> str: ...
    @property
    def key(self) -> str: ...
    def object_path(self, key: str) -> str: ...
    def request(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
        data: bytes | None = None,
    ) -> Any: ...


class Multipart:
    """A multipart upload of the XML API. It has an ID for as long as it is open."""

    def __init__(self, place: _Place, stamp: str) -> None:
        self._place, self._stamp = place, stamp
        self._path = f"{place.bucket}/{quote(place.key)}"
        self._id: str | None = None

    def _xml(self, method: str, path: str, *arguments: Any) -> ElementTree.Element:
        try:
            return ElementTree.fromstring(self._place.request(method, path, *arguments).body)
        except ElementTree.ParseError as error:
            raise OSError(errno.ENOSYS, f"the store of {self._place} has no XML API") from error

    def adopt(self) -> dict[int, tuple[int, Any]] | None:
        key = self._place.key
        listed = self._xml("GET", self._place.bucket, {"uploads": "", "prefix": key})
        uploads = [each for each in listed.iterfind("{*}Upload") if each.findtext("{*}Key") == key]
        if not (ids := [upload.findtext("{*}UploadId") for upload in uploads]):
            return None
        self._id = ids.pop()
        for other in ids:
            self._place.request("DELETE", self._path, {"uploadId": other})
        found, after = {}, None
        while True:
            page = self._xml("GET", self._path, {"uploadId": self._id, "part-number-marker": after})
            for part in page.iterfind("{*}Part"):
                number, size = (int(part.findtext(n, "0")) for n in ("{*}PartNumber", "{*}Size"))
                found[number] = size, part.findtext("{*}ETag")
            if page.findtext("{*}IsTruncated") != "true":
                return found
            after = page.findtext("{*}NextPartNumberMarker")

    def begin(self) -> None:
        headers = {f"x-goog-meta-{STAMP}": self._stamp, **_OCTETS}
        self._id = self._xml("POST", self._path, {"uploads": ""}, headers).findtext("{*}UploadId")

    def send(self, number: int, data: bytes) -> Any:
        query = {"partNumber": number, "uploadId": self._id}
        return self._place.request("PUT", self._path, query, _OCTETS, data).headers["ETag"]

    def join(self, receipts: list[Any]) -> None:
        parts = "".join(
            f"<Part><PartNumber>{number}</PartNumber><ETag>{escape(tag)}</ETag></Part>"
            for number, tag in enumerate(receipts, 1)
        )
        text = f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>"
        headers = {"Content-Type": "application/xml"}
        self._place.request("POST", self._path, {"uploadId": self._id}, headers, text.encode())
        self._id = None

    def discard(self) -> None:
        if self._id is not None:
            with suppress(FileNotFoundError):
                self._place.request("DELETE", self._path, {"uploadId": self._id})
            self._id = None


class Composite:
    """An object that is composed of temporary objects beside it. It owns those until `discard`."""

    def __init__(self, place: _Place, stamp: str, overwrite: bool) -> None:
        self._place, self._stamp, self._overwrite = place, stamp, overwrite
        self._temporaries: set[str] = set()

    def _temporary(self, number: int) -> str:
        key = f"{self._place.key}.part-{self._stamp[:16]}-{number}"
        self._temporaries.add(key)
        return key

    def adopt(self) -> None:
        return None

    def begin(self) -> None:
        """The first part begins it."""

    def send(self, number: int, data: bytes) -> str:
        key, path = self._temporary(number), f"upload/storage/v1/b/{self._place.bucket}/o"
        self._place.request("POST", path, {"uploadType": "media", "name": key}, _OCTETS, data)
        return key

    def join(self, receipts: list[Any]) -> None:
        keys, number = receipts, len(receipts)
        while len(keys) > _SOURCES_PER_COMPOSE:
            sources, keys = keys, []
            for start in range(0, len(sources), _SOURCES_PER_COMPOSE):
                number += 1
                keys.append(self._temporary(number))
                group = sources[start : start + _SOURCES_PER_COMPOSE]
                retry(self._place, partial(self._compose, group, keys[-1], overwrite=True))
        self._compose(keys, self._place.key, overwrite=self._overwrite)

    def _compose(self, sources: list[str], key: str, *, overwrite: bool) -> None:
        order = {
            "sourceObjects": [{"name": source} for source in sources],
            "destination": {
                "contentType": _OCTETS["Content-Type"],
                "metadata": {STAMP: self._stamp},
            },
        }
        self._place.request(
            "POST",
            f"{self._place.object_path(key)}/compose",
            {"ifGenerationMatch": None if overwrite else 0},
            {"Content-Type": "application/json"},
            json.dumps(order).encode(),
        )

    def discard(self) -> None:
        run_in_threads(self._remove, sorted(self._temporaries), _REMOVALS_AT_ONCE)

    def _remove(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self._place.request("DELETE", self._place.object_path(key))
        self._temporaries.discard(key)
