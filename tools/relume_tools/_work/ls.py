"""Lists a run's steps."""

import os
from collections.abc import Sequence
from typing import Any

import relume
from relume.plugin import Location


def history_of(folder: str) -> Sequence[Any]:
    """Give `Run.history()`. It is empty only for an empty folder; any other place is refused."""
    history = relume.Run(folder).history()
    if history:
        return history
    location = Location(folder)
    if not os.path.isdir(location.path):
        raise relume.NotFoundError(f"there is no run folder at {folder}")
    if location.names:
        raise relume.NotFoundError(
            f"{folder} holds no numbered checkpoints; for a single one, use `relume inspect`"
        )
    return []
