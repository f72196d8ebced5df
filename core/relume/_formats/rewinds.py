"""The record of the steps that a rewind has abandoned. It is one file, so a rewind is atomic.

A run that has no abandoned step has no record.
"""

from pathlib import Path

import msgspec

from relume._contracts.version import require_readable
from relume._data.errors import CorruptError
from relume._storage.location import Location

REWIND_RECORD = "relume-rewind.json"


class _Record(msgspec.Struct):
    """The file's content. `abandoned` gives, by name, the step that the run went back to."""

    version: int
    abandoned: dict[str, int]


def read_abandoned(folder: Location) -> dict[str, int]:
    place = folder / REWIND_RECORD
    try:
        record = msgspec.json.decode(place.read(), type=_Record)
    except FileNotFoundError:
        return {}
    except msgspec.MsgspecError as error:
        raise CorruptError(
            f"{place} is damaged, so nothing says which steps are abandoned; delete it, and "
            "rewind again or remove those steps"
        ) from error
    require_readable(record.version, place)
    return record.abandoned


def write_abandoned(folder: Location, abandoned: dict[str, int]) -> None:
    place = folder / REWIND_RECORD
    if abandoned:
        with place.staged(overwrite=True) as path:
            Path(path).write_bytes(msgspec.json.encode(_Record(1, abandoned)))
    else:
        place.remove()
        if not folder.fs:
            folder.sync()
