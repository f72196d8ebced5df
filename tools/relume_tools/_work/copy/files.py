"""Copies files and folders that no manifest vouches for, and compares each with its source."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from xxhash import xxh3_64_hexdigest

from relume import ExistsError
from relume.plugin import Location
from relume_tools._state.folders import is_transient
from relume_tools._state.sizes import Progress
from relume_tools._work.copy.transfer import are_same, send, size_of

_INDEX_SUFFIXES = (
    ".index",
    ".index.json",
    "/.metadata",
    "/_METADATA",
    "/_RELUME_MANIFEST",
    "/commit_success.txt",
)
"""Of the files that make others a checkpoint, in the order in which they are to appear."""


@dataclass
class Job:
    """One command's options, and the account that grows as it copies."""

    overwrite: bool
    progress: Progress
    sent: int = 0
    """The bytes that this command wrote."""
    found: int = 0
    """The bytes that were there already."""
    left: dict[str, str] = field(default_factory=dict)
    """What a whole copy would have and this one lacks, with the reason, by its source's path."""
    passed_over: dict[str, str] = field(default_factory=dict)
    """Likewise what is no loss, such as an unfinished save."""

    def send(self, source: Location, target: Location, size: int, *, resume: bool) -> None:
        with self.progress(f"Copying {source.parent.name}", size) as advance:
            sent = send(source, target, size, advance, resume=resume)
        self.sent += sent
        self.found += size - sent


def differs(target: Location) -> ExistsError:
    return ExistsError(f"{target} already exists and differs; pass --overwrite to replace it")


def _beside(target: Location) -> Location:
    """Give the hidden place where a target grows. It is the same for every try."""
    return target.parent / f".relume-{xxh3_64_hexdigest(os.fsencode(target.name))}.tmp"


def copy_file(source: Location, target: Location, job: Job, *, overwrite: bool) -> None:
    """The target appears only when it is whole. Of a growing log, it gets what is there now."""
    size = size_of(source)
    if are_same(source, target, size):
        job.found += size
        return
    if target.names:
        raise ExistsError(f"{target} is a folder, and {source} is a file; choose another path")
    if target.size() is not None and not overwrite:
        raise differs(target)
    place = target if target.fs else _beside(target)
    # An upload replaces the target before it can be compared, so it takes nothing on trust.
    for resume in (not target.fs, False):
        job.send(source, place, size, resume=resume)
        if are_same(source, place, size):
            if place is not target:
                target.publish(place.path, overwrite=overwrite)
            return
    place.remove()
    raise OSError(errno.EIO, f"the copy of {source} differs from it; is it being written?")


def index_last(names: Iterable[str]) -> list[str]:
    """Order files so that one which makes others a checkpoint comes after them."""

    def turn(name: str) -> tuple[list[bool], str]:
        return [f"/{name}".endswith(suffix) for suffix in reversed(_INDEX_SUFFIXES)], name

    return sorted(names, key=turn)


def files_under(folder: Location, names: Iterable[str], job: Job) -> Iterator[str]:
    """Give the files at and under these names. A link to a file counts as that file."""
    for name in names:
        entry = folder / name
        if is_transient(entry.name):
            continue
        if entry.size() is not None:
            yield name
        elif not entry.fs and (os.path.islink(entry.path) or not os.path.isdir(entry.path)):
            job.passed_over[str(entry)] = "it is a link or a special file"
        else:
            yield from files_under(folder, [f"{name}/{inner}" for inner in entry.names], job)


def copy_others(source: Location, target: Location, names: Iterable[str], job: Job) -> None:
    """Copy what lies beside checkpoints, such as configs and logs. A failure stops no other."""
    for name in index_last(files_under(source, names, job)):
        try:
            copy_file(source / name, target / name, job, overwrite=job.overwrite)
        except FileNotFoundError:
            job.passed_over[str(source / name)] = "it was removed meanwhile"
        except (ExistsError, PermissionError) as error:
            job.left[str(source / name)] = str(error)


def copy_folder(source: Location, target: Location, job: Job) -> None:
    """On a disk the folder appears in one step. None replaces another, which takes many."""
    names = index_last(files_under(source, source.names, job))
    if target.size() is not None:
        raise ExistsError(f"{target} is a file, and {source} is a folder; choose another path")
    present = set(files_under(target, target.names, job))
    for name in present:
        if name not in names or not are_same(source / name, target / name, size_of(source / name)):
            raise ExistsError(
                f"{target} already holds other files, such as {name}, and a folder in this format "
                "cannot be replaced atomically; choose another path"
            )
    job.found += sum(size_of(source / name) for name in present)
    place = target if target.fs or target.names else _beside(target)
    # What is left of a copy of something else must not get into this one.
    if place is not target and not set(files_under(place, place.listing(), job)) <= set(names):
        shutil.rmtree(place.path)
    for name in names:
        if name not in present:
            copy_file(source / name, place / name, job, overwrite=True)
    if place is not target:
        target.publish(place.path, overwrite=False)
