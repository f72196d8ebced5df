"""Chooses the format: by content for reading, and by name or suffix for writing."""

from relume._data.errors import (
    CorruptError,
    Error,
    NotFoundError,
    UnsupportedError,
    listing,
    nearest,
)
from relume._data.warn import warn
from relume._formats.strangers import identify, promised_opener
from relume._plugins import registry
from relume._plugins.specs import FormatSpec
from relume._storage.location import Location

DEFAULT_FORMAT = "relume"
_FOLDER_ENTRIES_TRIED = 200


def recognise(location: Location) -> FormatSpec | None:
    """Give the format that is surest of a path. One that fails to look does not stop the rest."""
    best, surest, failure = None, 0, None
    for spec in registry.formats():
        try:
            sureness = spec.recognise(location)
        except TimeoutError:
            raise  # The store is down, and each further format would wait as long.
        except (Error, OSError) as error:
            failure = failure or error
            continue
        except Exception:
            registry.log.exception("the format %r failed to examine %s", spec.name, location)
            continue
        if sureness > surest:
            best, surest = spec, sureness
    if failure and not best:
        raise failure
    # Asking by name refuses a name that two plugins offer.
    return registry.format_named(best.name) if best else None


def format_to_read(location: Location) -> FormatSpec:
    spec = recognise(location)
    if spec is None:
        raise _not_a_checkpoint(location)
    if location.fs and "remote_read" not in spec.capabilities:
        require(spec, "remote", f"read {location}", "copy it to a local disk")
    return spec


def format_to_write(location: Location, name: str | None) -> FormatSpec:
    spec = _format_by_suffix(location) if name is None else registry.format_named(name)
    require(spec, "write", "be written", "choose another format")
    if location.fs:
        require(spec, "remote", f"write to {location}", "save to a local disk")
    return spec


def _format_by_suffix(location: Location) -> FormatSpec:
    lowered = location.name.lower()
    chosen = [spec.name for spec in registry.formats() if lowered.endswith(spec.suffixes)]
    spec = registry.format_named(chosen[0] if chosen else DEFAULT_FORMAT)
    if opener := promised_opener(lowered, spec.suffixes):
        warn(
            f"{location} is written in the format {spec.name!r}, whatever its suffix says, so "
            f"{opener} cannot open it; choose another name, or pass format= to say what you mean",
            UserWarning,
        )
    return spec


def require(spec: FormatSpec, capability: str, action: str, remedy: str) -> None:
    if capability not in spec.capabilities:
        raise UnsupportedError(f"the format {spec.name!r} cannot {action}; {remedy}")


def _not_a_checkpoint(location: Location) -> Error:
    if location.head.startswith(b"version https://git-lfs"):
        return CorruptError(f"{location} is a Git LFS pointer, not the file; run `git lfs pull`")
    if location.head:
        return _in_no_format(location)
    if location.size() == 0:
        return CorruptError(f"{location} is an empty file; its save or its download was cut short")
    if not location.names:
        others = [name for name in location.parent.names if name != location.name]
        return NotFoundError(
            f"there is no checkpoint at {location}{nearest(location.name, others)}"
        )
    tried = location.names[-_FOLDER_ENTRIES_TRIED:]
    if inside := [repr(name) for name in tried if _is_checkpoint(location / name)]:
        count = "a checkpoint" if len(inside) == 1 else "several checkpoints"
        return NotFoundError(
            f"{location} is a folder that holds {count}; name one: {listing(inside)}"
        )
    return NotFoundError(f"there is no checkpoint in the folder {location}{registry.faults()}")


def _in_no_format(file: Location) -> Error:
    known = f"in none of the installed formats ({listing(s.name for s in registry.formats())})"
    if stranger := identify(file):
        return UnsupportedError(
            f"{file} is {stranger.what}, and so {known}; {stranger.remedy}{registry.faults()}"
        )
    if _is_checkpoint(file.parent):
        return NotFoundError(f"{file} is only a part of a checkpoint; name its folder")
    return UnsupportedError(
        f"{file} is {known}; if it was saved in one, its start has changed{registry.faults()}"
    )


def _is_checkpoint(location: Location) -> bool:
    try:
        return recognise(location) is not None
    except (Error, OSError):
        return False
