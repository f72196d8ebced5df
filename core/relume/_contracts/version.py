"""The version check.

The rule: a release reads every format version that any release has written, and refuses any other
before it looks at anything else in the file. A save writes the lowest version that can hold its
record, so that older releases read all that they can. Likewise, a plugin that was written for an
older interface keeps working, and one that was written for a newer interface is refused.
"""

from collections.abc import Callable

from relume._data.errors import VersionError, listing
from relume._data.record import Record

API_VERSION = 1

FORMAT_VERSIONS: dict[int, Callable[[Record], bool]] = {1: lambda record: True}
"""Each readable version, and whether it can hold a record. An entry is never removed.

To add a version, add its entry, and have the earlier ones decline what only it can hold.
"""


def version_to_write(record: Record) -> int:
    return min(version for version, can_hold in FORMAT_VERSIONS.items() if can_hold(record))


def require_readable(version: int | float | str, where: object) -> int:
    """Give a manifest's version, or refuse it."""
    if version not in FORMAT_VERSIONS:
        raise VersionError(
            f"{where} has format version {version!r}, and this release reads version "
            f"{listing(FORMAT_VERSIONS)}; upgrade relume to open it"
        )
    return int(version)


def require_supported_api(api: int, plugin: str) -> None:
    if api > API_VERSION:
        raise VersionError(
            f"{plugin!r} needs plugin interface {api}, and this release offers {API_VERSION}; "
            "upgrade relume"
        )
