"""Writes a command's output with a progress bar, and says what was written."""

from collections.abc import Mapping
from typing import Any

from relume_tools._cli import terminal
from relume_tools._state.files import Written, write
from relume_tools._state.wording import plural, short_path, size


def write_and_announce(
    path: str,
    tree: Any,
    *,
    format: str | None,
    overwrite: bool,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    written = write(
        path,
        tree,
        format=format,
        overwrite=overwrite,
        metadata=metadata,
        progress=terminal.progress,
    )
    announce(written)


def announce(written: Written) -> None:
    contents = f"{plural(written.arrays, 'array')}, {size(written.nbytes)}"
    if written.shards is not None:
        contents += f" in {plural(written.shards, 'file')}"
    terminal.say(f"Wrote {short_path(written.path)}: {contents}.")
