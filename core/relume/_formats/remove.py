"""Removing a checkpoint, through the format that knows its files."""

from contextlib import suppress

from relume._data.errors import CorruptError, UnsupportedError
from relume._formats.detect import format_to_read
from relume._formats.format import Format, LifeCycle
from relume._plugins import registry
from relume._storage.location import Location, PathLike, is_link


def remove(path: PathLike) -> None:
    """Remove a checkpoint, or the debris of a save that never finished. One rank calls it.

    The manifest goes first, so a kill never leaves a checkpoint with holes. Only relume's own
    files go: any others stay, and so does their folder. Of a symbolic link, only the link goes.

    Raises:
        NotFoundError: There is no checkpoint at the path.
        UnsupportedError: Another program wrote it, or its format cannot remove a folder.
        VersionError: A later release wrote it, with files that this one may not know.
    """
    location = Location(path)
    spec = format_to_read(location)
    if is_link(location):
        location.remove()
        return
    format = registry.implementation(spec)
    has_manifest = _has_manifest(format, location)
    if isinstance(format, LifeCycle):
        if format.remove(location):
            return
    elif location.size() is None:
        raise UnsupportedError(
            f"the format {spec.name!r} cannot tell its files in {location} from others; "
            "delete the folder yourself"
        )
    elif has_manifest:
        location.remove()
        return
    raise UnsupportedError(f"nothing shows that relume wrote {location}; delete it yourself")


def _has_manifest(format: Format, location: Location) -> bool:
    """Say whether a sound manifest proves the checkpoint to be relume's. It checks the version."""
    with suppress(CorruptError):
        reader = format.open(location, trust=False)
        reader.close()
        return bool(reader.record.identity)
    return False
