"""Moves one file's bytes between disks and stores, a chunk at a time. It verifies nothing."""

import errno
import os
from collections.abc import Iterable, Iterator

from relume.plugin import Location, Upload, run_in_threads
from relume_tools._state.sizes import Advance

CHUNK = 8 << 20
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
    if size <= CHUNK:
        target.put(b"".join(_chunks(source, 0, size)), overwrite=True)
        advance(size)
        return size
    # An unfinished upload is taken up even if it is not trusted, or it would be billed for ever.
    if upload := target.start_upload(size, resume=True):
        starts = upload.missing() if resume else range(0, size, upload.part_size)
        return _upload(source, upload, starts, size, advance)
    with target.store() as fs, fs.open(target.path, "wb") as file:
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


def _upload(
    source: Location, upload: Upload, starts: Iterable[int], size: int, advance: Advance
) -> int:
    """After a failure the upload is left open, for the next try to finish."""
    sizes = {start: min(upload.part_size, size - start) for start in starts}
    advance(size - sum(sizes.values()))

    def send_part(start: int) -> None:
        upload.send(start, _read(source, start, sizes[start]))
        advance(sizes[start])

    run_in_threads(send_part, list(sizes), _PARTS_AT_ONCE)
    upload.finish()
    return sum(sizes.values())
