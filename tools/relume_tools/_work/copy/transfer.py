"""Moves one file's bytes between disks and stores, a chunk at a time. It verifies nothing."""

import errno
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from relume.plugin import Location, run_in_threads
from relume_tools._state.sizes import Advance

CHUNK = 8 << 20
_MOST_PARTS = 10_000
_PARTS_AT_ONCE = 4


def size_of(file: Location) -> int:
    if (size := file.size()) is None:
        raise FileNotFoundError(errno.ENOENT, "No such file", str(file))
    return size


def _read(file: Location, start: int, size: int) -> bytes:
    data = file.read(start, size)
    if len(data) != size:
        raise OSError(errno.EIO, f"{file} gave {len(data):,} bytes of {size:,}; copy again")
    return data


def _chunks(file: Location, start: int, stop: int) -> Iterator[bytes]:
    for offset in range(start, stop, CHUNK):
        yield _read(file, offset, min(CHUNK, stop - offset))


def are_same(source: Location, target: Location, size: int) -> bool:
    """Say whether the target holds the source's first `size` bytes, and no more."""
    if target.size() != size:
        return False
    pairs = zip(_chunks(source, 0, size), _chunks(target, 0, size), strict=True)
    return all(ours == theirs for ours, theirs in pairs)


def send(source: Location, target: Location, size: int, advance: Advance, *, resume: bool) -> int:
    """Make the target the source's first `size` bytes, and give how many had to be sent.

    With `resume`, what an earlier try has left is taken on trust. On a disk the target grows in
    place. In an object store it appears when it is whole.
    """
    if resume and target.size() == size:
        if not target.fs:
            target.sync()
        advance(size)
        return 0
    target.parent.make_folder()
    if not target.fs:
        return _append(source, target, size, advance, resume=resume)
    if target.is_s3 and size > CHUNK:
        return _Upload(source, target, size, advance).run(resume=resume)
    with target.store() as fs:
        if size <= CHUNK:
            fs.pipe_file(target.path, b"".join(_chunks(source, 0, size)))
            advance(size)
            return size
        with fs.open(target.path, "wb") as file:
            for chunk in _chunks(source, 0, size):
                file.write(chunk)
                advance(len(chunk))
    return size


def _append(
    source: Location, target: Location, size: int, advance: Advance, *, resume: bool
) -> int:
    start = target.size() or 0
    # A link leads to bytes that belong to another checkpoint too.
    is_shared = os.path.islink(target.path) or (start and os.stat(target.path).st_nlink > 1)
    if not resume or start > size or is_shared:
        target.remove()
        start = 0
    advance(start)
    with open(target.path, "ab") as file:
        for chunk in _chunks(source, start, size):
            file.write(chunk)
            advance(len(chunk))
        file.flush()
        os.fsync(file.fileno())
    return size - start


class _Upload:
    """One S3 multipart upload. It is left open after a failure, for the next try to finish."""

    def __init__(self, source: Location, target: Location, size: int, advance: Advance) -> None:
        self._source, self._target, self._size, self._advance = source, target, size, advance
        self._bucket, self._key, _ = target.fs.split_path(target.path)
        self._part_size = CHUNK * -(-size // (CHUNK * _MOST_PARTS))
        self._parts: dict[int, dict[str, Any]] = {}
        """The store's description of each part that it has, by number."""

    def run(self, *, resume: bool) -> int:
        stale = self._open_uploads()
        if resume and stale:
            upload = stale.pop()
            self._find_parts(upload)
        else:
            upload = self._call("create_multipart_upload", Key=self._key)["UploadId"]
        # Their parts show in no listing, and are billed until they are aborted.
        for other in stale:
            self._call("abort_multipart_upload", Key=self._key, UploadId=other)
        numbers = range(1, -(-self._size // self._part_size) + 1)
        missing = [number for number in numbers if number not in self._parts]
        sent = sum(map(self._size_of, missing))
        self._advance(self._size - sent)
        run_in_threads(lambda number: self._send(upload, number), missing, _PARTS_AT_ONCE)
        fields = ("PartNumber", "ETag", "ChecksumSHA256")
        parts = [{k: v for k, v in self._parts[n].items() if k in fields} for n in numbers]
        self._call(
            "complete_multipart_upload",
            Key=self._key,
            UploadId=upload,
            MultipartUpload={"Parts": parts},
        )
        return sent

    def _size_of(self, number: int) -> int:
        return min(self._part_size, self._size - (number - 1) * self._part_size)

    def _open_uploads(self) -> list[str]:
        # Listing them takes a permission of its own.
        with suppress(PermissionError):
            uploads = self._call("list_multipart_uploads", Prefix=self._key).get("Uploads", [])
            return [upload["UploadId"] for upload in uploads if upload["Key"] == self._key]
        return []

    def _find_parts(self, upload: str) -> None:
        page = {"IsTruncated": True, "NextPartNumberMarker": 0}
        while page.get("IsTruncated"):
            after = page["NextPartNumberMarker"]
            reply = self._call("list_parts", Key=self._key, UploadId=upload, PartNumberMarker=after)
            for part in reply.get("Parts", []):
                if part["Size"] == self._size_of(part["PartNumber"]):
                    self._parts[part["PartNumber"]] = part
            page = reply

    def _send(self, upload: str, number: int) -> None:
        body = _read(self._source, (number - 1) * self._part_size, self._size_of(number))
        reply = self._call(
            "upload_part", Key=self._key, UploadId=upload, PartNumber=number, Body=body
        )
        self._parts[number] = reply | {"PartNumber": number}
        self._advance(len(body))

    def _call(self, method: str, **arguments: object) -> Any:
        with self._target.store() as fs:
            return fs.call_s3(method, fs.req_kw, Bucket=self._bucket, **arguments)
