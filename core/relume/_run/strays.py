"""What a run's folder holds apart from its steps. "Nothing here" is said only of an empty place."""

import re
from contextlib import suppress

from relume import _api as relume
from relume._data.errors import listing as enumeration
from relume._formats.detect import recognise
from relume._formats.steps import Listing, life_cycle
from relume._plugins import registry
from relume._run.fence import claims_in
from relume._run.folder import FORMAT, Folder
from relume.plugin import Location

_NUMBER = re.compile(r"[0-9]+")
_ENTRIES_TRIED = 200
_NAMED = 20


def refuse_other_uses(folder: Folder) -> None:
    """A path that names one checkpoint must not pass for an empty run."""
    location = Location(folder.location)
    if location.size() is not None:
        raise relume.ContractError(f"{folder} is a file, and a run is a folder; name another")
    if _is_one_checkpoint(location):
        raise relume.ContractError(
            f"{folder} is one checkpoint, and a run is a folder of them; name the folder above "
            "it, or use relume.restore"
        )


def _is_one_checkpoint(location: Location) -> bool:
    if not life_cycle().is_committed(location) or _format_of(location) != FORMAT:
        return False
    try:
        relume.open(location).close()
    except relume.Error:
        # An unreadable manifest with nothing beside it may be a note of the user's.
        return len(location.names) > 1
    return True


def is_orphan(folder: Folder, listing: Listing, step: int) -> bool:
    """Say whether a step has data and no manifest, with nothing to prove that its save failed."""
    name = listing.own_name(step)
    if name in listing.abandoned or any(claim.step == step for claim in claims_in(listing)):
        return False
    has_data = registry.format_named(FORMAT).recognise(folder.at(step)) > 0
    if not has_data or folder.is_debris(name) or folder.is_committed(step):
        return False
    # A job beside this reader may have begun the save, or pruned the step, since the listing.
    now = folder.list()
    return name in now.names and not claims_in(now)


def refuse_lost_manifests(folder: Folder, listing: Listing) -> list[int]:
    """Refuse a run that has no step and several orphans. Give its one orphan, if it has one.

    One may be a first save that was killed. With several, the run was once whole.
    """
    orphans = [step for step in listing.own_numbers if is_orphan(folder, listing, step)]
    if len(orphans) > 1:
        raise relume.CorruptError(
            f"the steps in {folder} have data and no manifest: {enumeration(orphans, _NAMED)}. "
            "If this is a copy, copy the manifests too; to start afresh, use another folder"
        )
    return orphans


def passed_over(folder: Folder, listing: Listing, resumed: int | None) -> str:
    """Name the checkpoints that may be newer than the step resumed, and cannot be taken over."""
    floor = -1 if resumed is None else resumed
    later = [entry for step in listing.numbers if step > floor for entry in listing.entries(step)]
    # One checkpoint may be several files with one stem.
    known = {_stem(name) for name in (*listing.abandoned, *(entry.name for entry in later))}
    names = [name for name in listing.names if resumed is None or _number_in(name) > resumed]
    own = {listing.own_name(step): step for step in listing.own_numbers}
    found = []
    for name in [name for name in names if _stem(name) not in known][-_ENTRIES_TRIED:]:
        format = _format_of(folder.location / name)
        if name in own and format == FORMAT:
            if is_orphan(folder, listing, own[name]):
                found.append(f"{name!a} (data with no manifest)")
        elif format and ".aside-" not in name and not folder.is_debris(name):
            found.append(f"{name!a} ({format})")
        elif resumed is None and not format and _is_run(folder.location / name):
            found.append(f"{name!a} (a run)")
    if resumed is None and not found and (format := _format_of(listing.folder)):
        found.append(f"the folder itself ({format})")
    if not found:
        return ""
    start = "starts from step 0" if resumed is None else f"goes on from step {resumed}"
    return (
        f"resume {start}, although {folder} holds checkpoints that it cannot take over: "
        f"{enumeration(found, _NAMED)}. To go on from a whole one, read it with relume.restore, "
        "and save it with run.save"
    )


def _stem(name: str) -> str:
    return name.partition(".")[0]


def _number_in(name: str) -> int:
    return int(found[0]) if (found := _NUMBER.search(name)) else -1


def _format_of(location: Location) -> str | None:
    # A file that cannot be read is no reason to stop a job.
    with suppress(relume.Error, PermissionError, FileNotFoundError):
        if spec := recognise(location):
            return spec.name
    return None


def _is_run(location: Location) -> bool:
    with suppress(relume.Error, PermissionError):
        return any(Listing(location).newest_first())
    return False
