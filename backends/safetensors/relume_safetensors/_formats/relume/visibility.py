"""Checks that the ranks of a save see one another's files."""

import time

from relume import GroupError
from relume.plugin import Location
from relume_safetensors._formats.relume.file_system import kind_of

_PATIENCE, _PAUSE = 6.0, 0.25
"""Seconds. Some mounts, such as gcsfuse, remember a missing name where no program can clear it."""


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
