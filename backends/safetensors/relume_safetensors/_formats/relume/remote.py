"""Data files in an object store: streamed from memory, and read by range."""

import errno
from contextlib import nullcontext, suppress
from threading import Lock
from typing import Any

from relume.plugin import Location
from relume_safetensors._formats.relume.layout import WINDOW, Places

_MAX_PARTS = 10_000
_MIN_WINDOWS_PER_PART = 2
"""S3 wants at least 5 MiB in every part but the last."""
_ONE_CONNECTION = {"ftp", "sftp"}
_turns = Lock()


def part_size(size: int) -> int:
    return WINDOW * max(_MIN_WINDOWS_PER_PART, -(-size // (WINDOW * _MAX_PARTS)))


class _Stream:
    """A new object in any fsspec store, written in order."""

    threads = 1

    def __init__(self, location: Location) -> None:
        self._location = location
        with location.store() as fs:
            self._file = fs.open(location.path, "wb")

    def write(self, start: int, data: memoryview) -> None:
        with self._location.store():
            self._file.write(data)

    def finish(self) -> None:
        with self._location.store():
            self._file.close()

    def close(self) -> None:
        # After a failure this leaves debris at worst, and its own error would hide the cause.
        with suppress(OSError):
            self.finish()


class _Multipart:
    """A new S3 object. The thread that brings a part's last window uploads that part.

    Windows are handed out in order, so memory holds at most one part more than there are threads.
    """

    threads = 6

    def __init__(self, location: Location, size: int) -> None:
        self._location, self._size, self._part_size = location, size, part_size(size)
        self._lock = Lock()
        self._filling: dict[int, dict[int, bytes]] = {}
        self._parts: list[dict[str, Any]] = []
        self._upload: str | None = None
        if size > self._part_size:
            self._upload = self._call("create_multipart_upload")["UploadId"]

    def write(self, start: int, data: memoryview) -> None:
        index = start // self._part_size
        if (body := self._add(index, start, bytes(data))) is None:
            return
        if self._upload is None:
            self._call("put_object", Body=body)
            return
        reply = self._call("upload_part", UploadId=self._upload, PartNumber=index + 1, Body=body)
        part = {"PartNumber": index + 1, "ETag": reply["ETag"]}
        if "ChecksumSHA256" in reply:
            part["ChecksumSHA256"] = reply["ChecksumSHA256"]
        self._parts.append(part)

    def _add(self, index: int, start: int, window: bytes) -> bytes | None:
        """Give the whole part if this window completes it."""
        wanted = min(self._part_size, self._size - index * self._part_size)
        with self._lock:
            windows = self._filling.setdefault(index, {})
            windows[start] = window
            if sum(map(len, windows.values())) < wanted:
                return None
            del self._filling[index]
        return b"".join(windows[start] for start in sorted(windows))

    def finish(self) -> None:
        if self._upload is not None:
            parts = {"Parts": sorted(self._parts, key=lambda part: part["PartNumber"])}
            self._call("complete_multipart_upload", UploadId=self._upload, MultipartUpload=parts)
            self._upload = None

    def close(self) -> None:
        self._filling.clear()
        # The parts of an unfinished upload show in no listing, and are billed until it is aborted.
        if self._upload is not None:
            with suppress(OSError):
                self._call("abort_multipart_upload", UploadId=self._upload)

    def _call(self, method: str, **arguments: object) -> Any:
        with self._location.store() as fs:
            bucket, key, _ = fs.split_path(self._location.path)
            return fs.call_s3(method, fs.req_kw, Bucket=bucket, Key=key, **arguments)


def remote_sink(location: Location, size: int) -> _Multipart | _Stream:
    """Give a new object, which is uploaded in parallel parts where the store is S3."""
    return _Multipart(location, size) if location.is_s3 else _Stream(location)


class RemoteSource:
    """An object that several threads read by range."""

    threads = 8

    def __init__(self, location: Location) -> None:
        self._location = location

    def read(
        self, start: int, stop: int, scratch: memoryview, places: Places, *, again: bool
    ) -> tuple[memoryview, bool]:
        location = self._location
        with _turns if str(location).partition(":")[0] in _ONE_CONNECTION else nullcontext():
            data = location.read(start, stop - start)
            # A reply that is cut short is damage only if the object itself is.
            if len(data) != stop - start and (location.size() or 0) >= stop:
                raise OSError(
                    errno.EIO,
                    f"{location} sent {len(data):,} bytes for a range of {stop - start:,}",
                )
        return memoryview(data), False
