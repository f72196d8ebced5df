"""The `files` option of a save."""

import os
from collections.abc import Mapping
from contextlib import suppress

from relume._data.errors import NotFoundError, UnsupportedError
from relume._formats.format import HoldsFiles
from relume._plugins import registry
from relume._plugins.specs import FormatSpec
from relume._storage.location import Location, PathLike

Files = Mapping[str, bytes | bytearray | memoryview | PathLike]
_SHOWN = 200


def take_files(
    files: Files | None, spec: FormatSpec, *, copy: bool = False
) -> dict[str, bytes | Location]:
    """Refuse what the format cannot save. `copy` reads each path now, for a save made later."""
    if files is not None and not isinstance(files, Mapping):
        raise UnsupportedError(
            f"files is a {type(files).__name__}; pass a dict from each name to bytes or a path"
        )
    if not files:
        return {}
    format = registry.implementation(spec)
    if not isinstance(format, HoldsFiles):
        raise UnsupportedError(
            f"the format {spec.name!r} cannot hold files; use the default format"
        )
    for name in files:
        if not isinstance(name, str):
            raise UnsupportedError(f"the name of a file is a str, and not {name!r}")
    format.check_file_names(list(files))
    return {name: _content(name, value, copy) for name, value in files.items()}


def _content(name: str, value: object, copy: bool) -> bytes | Location:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if not isinstance(value, str | os.PathLike | Location):
        raise UnsupportedError(
            f"files[{name!r}] is a {type(value).__name__}; pass bytes, or the path of a file"
        )
    source = _existing_file(value)
    if source is None:
        raise NotFoundError(
            f"files[{name!r}] is taken for a path, and there is no file at "
            f"{str(value)[:_SHOWN]!r}; encode text to bytes, and name each file of a folder"
        )
    return source.read() if copy else source


def _existing_file(path: PathLike) -> Location | None:
    # Text that was meant as the content may be no possible path at all.
    with suppress(ValueError, UnsupportedError):
        source = Location(path)
        is_file = source.size() is not None if source.fs else os.path.isfile(source.path)
        return source if is_file else None
    return None
