"""Which files in a folder are relume's, though their names do not show it.

The manifest owns the names that it lists, whatever they now hold. Any other save's claim, such as
a killed one's, owns a name only while the file there has the very bytes that it lists.
"""

import os
import warnings
from collections.abc import Collection, Iterable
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


def unite_files(token: str, offers: list[list[Attachment]]) -> tuple[Claim, dict[str, int]]:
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


def claimed_names(
    folder: Location, listing: Iterable[str], *, apart_from: Collection[str] = ()
) -> list[str]:
    """Give the files that the claims in a listing prove to be relume's."""
    files: set[Attachment] = set()
    for name in filter(is_claim, listing):
        # A claim is whole before any of its files has its name, so a torn one owns nothing.
        with suppress(FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
            files.update(msgspec.json.decode((folder / name).read(), type=Claim).files)
    others = [file for file in files if file.name not in apart_from]
    return sorted({file.name for file in others if holds(folder / file.name, file)})


def remove_attached(folder: Location, names: Collection[str]) -> None:
    """Remove files durably, and the sub-folders that this leaves empty."""
    if not folder.fs:
        names = [name for name in names if _is_file_inside(folder, name)]
    folder.remove_files(names)
    if folder.is_s3 or not names:
        return
    for parent in sorted({parent for name in names for parent in parents_of(name)}, reverse=True):
        place = folder / parent
        if not place.listing():
            with suppress(OSError), place.store() as fs:
                (fs or os).rmdir(place.path)
        elif not folder.fs:
            place.sync()
    if not folder.fs:
        folder.sync()


def _is_file_inside(folder: Location, name: str) -> bool:
    """What lies beyond a symbolic link belongs elsewhere."""
    has_link = any(os.path.islink((folder / parent).path) for parent in parents_of(name))
    return not has_link and (folder / name).size() is not None
