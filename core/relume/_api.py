"""The public names, apart from `Run`, which is built on them."""

from relume._contracts.reconstruction import Build
from relume._data.errors import (
    ContractError,
    CorruptError,
    Error,
    ExistsError,
    GroupError,
    InexactWarning,
    NotFoundError,
    UnsupportedError,
    UntrustedError,
    VersionError,
)
from relume._data.items import RNG, PerRank
from relume._data.leaf import Leaf
from relume._data.report import Report
from relume._formats.checkpoint import Checkpoint, load, open
from relume._formats.remove import remove
from relume._formats.reshaping.source import Source
from relume._plugins.registry import backends
from relume._plugins.roles import Group
from relume._restore.restore import check, restore
from relume._save.save import save

__all__ = [
    "RNG",
    "Build",
    "Checkpoint",
    "ContractError",
    "CorruptError",
    "Error",
    "ExistsError",
    "Group",
    "GroupError",
    "InexactWarning",
    "Leaf",
    "NotFoundError",
    "PerRank",
    "Report",
    "Source",
    "UnsupportedError",
    "UntrustedError",
    "VersionError",
    "backends",
    "check",
    "load",
    "open",
    "remove",
    "restore",
    "save",
]
