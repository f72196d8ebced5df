"""Opens the checkpoints that commands read, and writes what they make without harming either."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import relume
from relume.plugin import Location
from relume_tools._state.sizes import Progress, metered, stored_bytes
from relume_tools._state.trees import leaves
from relume_tools._state.wording import listed, short_path

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Written:
    """What a finished write put at a path."""

    path: str
    arrays: int
    nbytes: int
    shards: int | None = None
    """How many files hold the arrays, if the output is a folder of shards."""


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


def warn_of_files_left(checkpoint: relume.Checkpoint) -> None:
    if checkpoint.files:
        warnings.warn(
            f"the output lacks the files that are attached to {short_path(checkpoint.path)}: "
            f"{listed(list(checkpoint.files))}; copy them from that folder if you need them",
            stacklevel=2,
        )


def write(
    path: str,
    tree: Any,
    *,
    format: str | None,
    overwrite: bool,
    progress: Progress,
    metadata: Mapping[str, Any] | None = None,
    files: Mapping[str, bytes] | None = None,
) -> Written:
    """Save a tree of leaves from this process alone."""
    total = stored_bytes(tree)
    with progress("Writing", total) as advance:
        state = metered(tree, advance)
        relume.save(
            path,
            state,
            format=format,
            metadata=metadata,
            files=files,
            overwrite=overwrite,
            group=False,
        )
    # A folder has no size of its own.
    return Written(path, arrays=len(leaves(tree)), nbytes=Location(path).size() or total)
