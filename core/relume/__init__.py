"""Save a training run and bring it back exactly. Backend authors start at `relume.plugin`."""

from relume._data.errors import (
    ContractError,
    CorruptError,
    Error,
    ExistsError,
    GroupError,
    NotFoundError,
    UnsupportedError,
    UntrustedError,
    VersionError,
)
from relume._data.items import RNG, Build, PerRank
from relume._data.record import Leaf
from relume._data.report import Report
from relume._formats.checkpoint import Checkpoint, load, open
from relume._plugins.registry import backends
from relume._plugins.roles import Group
from relume._restore.restore import check, restore
from relume._run import Run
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
    "Leaf",
    "NotFoundError",
    "PerRank",
    "Report",
    "Run",
    "UnsupportedError",
    "UntrustedError",
    "VersionError",
    "backends",
    "check",
    "load",
    "open",
    "restore",
    "save",
]
