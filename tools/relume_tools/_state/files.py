"""Opens the checkpoints that commands read, and writes what they make without harming either."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import relume
from relume import Checkpoint
from relume.plugin import Location
from relume_tools._state.sizes import Progress, metered, stored_bytes
from relume_tools._state.trees import leaves

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Written:
    """What a finished write put at a path."""

    path: str
    arrays: int
    nbytes: int
    shards: int | None = None
    """How many files hold the arrays, if the output is a folder of shards."""


def open_newest(path: PathLike, *, trust: bool) -> Checkpoint:
    """Open a checkpoint, or the newest one of a run."""
    try:
        return relume.open(path, trust=trust)
    except relume.NotFoundError:
        run = relume.Run(path)
        if not (steps := run.steps()):
            raise
    return relume.open(run.path(steps[-1]), trust=trust)


def _resolved(path: PathLike) -> str:
    """Give a path with no links in it and a slash at its end, so that `a` is no prefix of `ab`."""
    location = Location(path)
    text = str(location) if location.fs else os.path.realpath(location.path)
    return text.replace(os.sep, "/") + "/"


def keep_apart(destination: PathLike, *others: PathLike) -> None:
    """Refuse an output that is, holds or is inside something else that the command uses."""
    for other in others:
        output, used = _resolved(destination), _resolved(other)
        if output.startswith(used) or used.startswith(output):
            raise relume.ExistsError(
                f"writing {os.fspath(destination)} would change {os.fspath(other)}; "
                "choose another path for the output"
            )


def write(
    path: str,
    tree: Any,
    *,
    format: str | None,
    overwrite: bool,
    progress: Progress,
    metadata: Mapping[str, Any] | None = None,
) -> Written:
    """Save a tree of leaves from this process alone."""
    total = stored_bytes(tree)
    with progress("Writing", total) as advance:
        state = metered(tree, advance)
        relume.save(path, state, format=format, metadata=metadata, overwrite=overwrite, group=False)
    # A folder has no size of its own.
    return Written(path, arrays=len(leaves(tree)), nbytes=Location(path).size() or total)
