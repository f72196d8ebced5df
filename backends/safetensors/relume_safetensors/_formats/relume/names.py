"""The names of the files in a checkpoint. Those of one save share a random token."""

import re
from collections.abc import Collection

from relume import UnsupportedError

MANIFEST = "manifest.json"
_OURS = re.compile(
    r"relume-([0-9a-f]{16})(-\d+\.safetensors|\.pending|\.files|-\d+\.staged)"
    r"(\.part-[0-9a-f]{16}-\d+)?"  # A store may keep the parts of an upload as objects.
)
_MAX_NAME_BYTES = 255
_SEAL = re.compile(rb'{"version": \d+, "checksum": "[0-9a-f]{16}", ')
SEAL_BYTES = 64
"""Enough of a manifest's start to hold its checksum, which tells one save from another."""


def data_name(token: str, number: int) -> str:
    return f"relume-{token}-{number:05}.safetensors"


def pending_name(token: str) -> str:
    return f"relume-{token}.pending"


def claim_name(token: str) -> str:
    return f"relume-{token}.files"


def staged_name(token: str, index: int) -> str:
    return f"relume-{token}-{index:05}.staged"


def token_of(name: str) -> str | None:
    found = _OURS.fullmatch(name)
    return found[1] if found else None


def is_pending(name: str) -> bool:
    return name.endswith(".pending")


def is_claim(name: str) -> bool:
    return name.endswith(".files") and token_of(name) is not None


def is_sealed(head: bytes) -> bool:
    """Say whether a file starts as every version of a manifest does."""
    return _SEAL.match(head) is not None


def parents_of(name: str) -> list[str]:
    """Give the sub-folders that lead to a file, the outermost first."""
    parts = name.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts))]


def check_file_names(names: Collection[str]) -> None:
    """Refuse names that would leave the folder, or clash on any disk that it may be copied to."""
    seen: dict[str, str] = {}
    for name in names:
        if problem := _problem_with(name):
            raise UnsupportedError(f"a file cannot be named {name!r}: {problem}; rename it")
        if (other := seen.setdefault(name.casefold(), name)) != name:
            raise UnsupportedError(
                f"the files {other!r} and {name!r} differ only in case; rename one"
            )
    for name in names:
        for parent in parents_of(name.casefold()):
            if parent in seen:
                raise UnsupportedError(
                    f"{seen[parent]!r} cannot be both a file and the folder of {name!r}; rename one"
                )


def _problem_with(name: str) -> str | None:
    parts = name.split("/")
    if {"", ".", ".."} & set(parts):
        return "a name is a relative path with no empty part, and no '.' or '..'"
    if not name.isprintable() or "\\" in name or ":" in name:
        return "a name has only printable characters, and no backslash or colon"
    if any(len(part.encode()) > _MAX_NAME_BYTES for part in parts):
        return f"each part of a name has at most {_MAX_NAME_BYTES} bytes"
    if (first := parts[0].casefold()) == MANIFEST or token_of(first):
        return "the checkpoint needs that name for itself"
    return None
