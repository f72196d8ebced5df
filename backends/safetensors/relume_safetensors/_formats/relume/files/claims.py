"""Which files in a folder are relume's, though their names do not show it.

The manifest owns the names that it lists, whatever they now hold. Any other save's claim, such as
a killed one's, owns a name only while the file there has the very bytes that it lists.
"""

import os
import warnings
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress

import msgspec

from relume import Error, InexactWarning
from relume.plugin import Location, decode_manifest
from relume_safetensors._formats.relume.files.content import holds
from relume_safetensors._formats.relume.layout import Attachment, Claim, Storage
from relume_safetensors._formats.relume.names import (
    MANIFEST,
    check_file_names,
    is_claim,
    parents_of,
)


def unite_files(token: str, offers: Sequence[Sequence[Attachment]]) -> tuple[Claim, dict[str, int]]:
    """Give the files of all ranks, and the rank that writes each: the first that has its name."""
    files: dict[str, Attachment] = {}
    writers: dict[str, int] = {}
    differing = set()
    for rank, offer in enumerate(offers):
        for file in offer:
            writers.setdefault(file.name, rank)
            if files.setdefault(file.name, file) != file:
                differing.add(file.name)
    check_file_names(files)
    if differing:
        warnings.warn(
            f"the ranks gave different contents for the files {sorted(differing)}, and only the "
            "first rank's are saved; give each rank's file a name of its own",
            InexactWarning,
            stacklevel=2,
        )
    return Claim(token, list(files.values())), writers


def committed_names(folder: Location) -> list[str]:
    """Give the files that the manifest lists, or none if it cannot be read."""
    manifest = folder / MANIFEST
    with suppress(FileNotFoundError, Error):
        if claim := decode_manifest(manifest.read(), manifest, Storage)[1].attached:
            return list(claim.names)
    return []


def read_claims(folder: Location, listing: Iterable[str]) -> set[Attachment]:
    """Give all the files that the claims in a listing name."""
    files: set[Attachment] = set()
    for name in filter(is_claim, listing):
        # A claim is whole before any of its files has its name, so a torn one owns nothing.
        with suppress(FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
            files.update(msgspec.json.decode((folder / name).read(), type=Claim).files)
    return files


def standing(folder: Location, files: Iterable[Attachment], apart_from: Container[str]) -> set[str]:
    """Name those of these files that are in the folder, with their very bytes."""
    others = [file for file in files if file.name not in apart_from]
    return {file.name for file in others if holds(folder / file.name, file)}


def remove_attached(folder: Location, names: set[str], claimed: Iterable[Attachment]) -> None:
    """Remove files durably, and then the empty sub-folders of those and of the claimed files."""
    inside = [name for name in sorted(names) if not _is_beyond_link(folder, name)]
    folder.remove_files(name for name in inside if folder.fs or (folder / name).size() is not None)
    mentioned = names | {file.name for file in claimed}
    if folder.is_s3 or not mentioned:
        return
    parents = {parent for name in mentioned for parent in parents_of(name)}
    for name in sorted(parents, reverse=True):
        place = folder / name
        if not place.listing() and not _is_beyond_link(folder, name):
            place.remove_if_empty()
        elif not folder.fs:
            with suppress(FileNotFoundError, NotADirectoryError):
                place.sync()
    if not folder.fs:
        folder.sync()


def _is_beyond_link(folder: Location, name: str) -> bool:
    """What a symbolic link leads to belongs elsewhere."""
    return not folder.fs and any(os.path.islink((folder / part).path) for part in parents_of(name))
