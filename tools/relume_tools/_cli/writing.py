"""Writes a command's output with a progress bar, and says what was written."""

from collections.abc import Mapping
from typing import Any

from relume import Checkpoint
from relume_tools._cli import terminal
from relume_tools._state.files import Written, warn_of_files_left, write
from relume_tools._state.folders import formats
from relume_tools._state.wording import plural, short_path, size


def write_and_announce(
    path: str,
    tree: Any,
    *,
    format: str | None,
    overwrite: bool,
    metadata: Mapping[str, Any] | None = None,
    files: Mapping[str, bytes] | None = None,
) -> None:
    written = write(
        path,
        tree,
        format=format,
        overwrite=overwrite,
        metadata=metadata,
        files=files,
        progress=terminal.progress,
    )
    announce(written)


def files_to_carry(checkpoint: Checkpoint, path: str, format: str | None) -> Mapping[str, bytes]:
    """Give a checkpoint's attached files if the output can hold them, and else say they stay."""
    suffixes = tuple(suffix for spec in formats().values() for suffix in spec.suffixes)
    if format == checkpoint.format or (format is None and not path.lower().endswith(suffixes)):
        return checkpoint.files
    warn_of_files_left(checkpoint)
    return {}


def announce(written: Written) -> None:
    contents = f"{plural(written.arrays, 'array')}, {size(written.nbytes)}"
    if written.shards is not None:
        contents += f" in {plural(written.shards, 'file')}"
    terminal.say(f"Wrote {short_path(written.path)}: {contents}.")
