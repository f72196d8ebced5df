"""The bytes of one file: summing, comparing and writing them, a window at a time."""

import os
from collections.abc import Iterator, Mapping

from xxhash import xxh3_64

from relume import ContractError
from relume.plugin import Location
from relume_safetensors._formats.relume.layout import WINDOW, Attachment, Claim
from relume_safetensors._formats.relume.names import staged_name, token_of

Content = bytes | Location


def describe(name: str, content: Content) -> Attachment:
    digest, size = xxh3_64(), 0
    for window in _windows(content):
        digest.update(window)
        size += len(window)
    return Attachment(name, size, digest.hexdigest())


def holds(place: Location, file: Attachment) -> bool:
    """Say whether exactly this file's bytes are at a place."""
    try:
        return place.size() == file.size and describe(file.name, place) == file
    except FileNotFoundError:
        return False


def staged_places(folder: Location, claim: Claim) -> dict[Attachment, Location]:
    """Give the place at which each file waits until it can take its own name."""
    return {file: folder / staged_name(claim.token, i) for i, file in enumerate(claim.files)}


def stage(folder: Location, claim: Claim, contents: Mapping[str, Content]) -> None:
    for file, place in staged_places(folder, claim).items():
        if file.name in contents:
            write(place, file, contents[file.name])


def write(place: Location, file: Attachment, content: Content, *, overwrite: bool = True) -> None:
    """Write a file durably. Only in an object store does it appear in one step."""
    if not place.fs:
        if not _link(content, place):
            _copy(content, file, place.path)
        return
    with place.staged(overwrite=overwrite) as path:
        _copy(content, file, path)


def _link(content: Content, place: Location) -> bool:
    """A data file of this very save never changes, so it can stand under a second name."""
    if isinstance(content, bytes) or (token := token_of(content.name)) is None:
        return False
    if token != token_of(place.name):
        return False
    try:
        os.link(content.path, place.path)
    except OSError:
        return False
    return True


def _copy(content: Content, file: Attachment, path: str) -> None:
    digest = xxh3_64()
    with open(path, "xb") as copy:
        for window in _windows(content):
            digest.update(window)
            copy.write(window)
        copy.flush()
        os.fsync(copy.fileno())
    if digest.hexdigest() != file.checksum:
        raise ContractError(
            f"{content!s} changed while it was being saved as {file.name!r}; pass its bytes instead"
        )


def _windows(content: Content) -> Iterator[bytes]:
    if isinstance(content, bytes):
        yield content
        return
    with content.open() as file:
        while window := file.read(WINDOW):
            yield window
