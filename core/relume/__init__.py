"""Save a training run and bring it back exactly. Backend authors start at `relume.plugin`."""

from relume._checkpoint import Checkpoint, load, open
from relume._errors import (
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
from relume._items import RNG, Build, PerRank
from relume._protocols import Group
from relume._record import Leaf
from relume._registry import backends
from relume._report import Report
from relume._restore import check, restore
from relume._run import Run
from relume._save import save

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
