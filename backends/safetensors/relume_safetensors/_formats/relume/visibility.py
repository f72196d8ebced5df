"""Checks that the ranks of a save see one another's files."""

import secrets
import time
from contextlib import suppress

from relume import GroupError
from relume.plugin import Location, Team
from relume_safetensors._formats.relume.file_system import kind_of
from relume_safetensors._formats.relume.names import pending_name

_PATIENCE, _PAUSE = 6.0, 0.25
"""Seconds. Some mounts, such as gcsfuse, remember a missing name where no program can clear it."""


def may_be_bucket(folder: Location) -> bool:
    return not folder.fs and kind_of(folder.path) == "fuse"


def require_seen_by_first(folder: Location, team: Team) -> None:
    """Try whether rank 0 sees a file of the last rank's, before any data is written in vain.

    A mounted bucket may keep rank 0's listing of the folder for minutes.
    """
    trial = folder / pending_name(secrets.token_hex(8))
    try:
        if team.rank == team.size - 1:
            write_pending(trial)
        name = team.exchange("trial written", trial.name, str)[-1]
        if team.rank == 0:
            require_visible(folder / name, None, team.size - 1)
        team.exchange("trial seen")
    finally:
        if team.rank == team.size - 1:
            with suppress(OSError):
                trial.remove()


def write_pending(place: Location) -> None:
    """Write and close a pending file, so that other machines see it even in a mounted bucket."""
    with open(place.path, "xb") as file:
        # An empty file may still be on its way to the bucket when `close` returns.
        file.write(b"\n")


def require_visible(file: Location, size: int | None, rank: int) -> None:
    """Raise unless a file that rank 0 shares with this rank is here. `size` may be None for any."""
    deadline = time.monotonic() + _PATIENCE
    while (found := file.size()) is None or size not in (None, found):
        kind = "store" if file.fs else kind_of(file.path)
        if kind in ("fuse", "network") and time.monotonic() < deadline:
            time.sleep(_PAUSE)
            continue
        advice = "; if it is a mounted bucket, save to its s3:// or gs:// URL"
        raise GroupError(
            f"the files of rank {rank} and of rank 0 are not together in {file.parent}: the ranks "
            "do not share that file system, or something else removed files during the save"
            f"{advice if kind == 'fuse' else ''}"
        )
