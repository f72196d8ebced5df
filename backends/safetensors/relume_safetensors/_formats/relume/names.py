"""The names of the files in a checkpoint. Those of one save share a random token."""

import re

MANIFEST = "manifest.json"
_OURS = re.compile(r"relume-([0-9a-f]{16})(-\d+\.safetensors|\.pending)")
_SEAL = re.compile(rb'{"version": \d+, "checksum": "[0-9a-f]{16}", ')
SEAL_BYTES = 64
"""Enough of a manifest's start to hold its checksum, which tells one save from another."""


def data_name(token: str, rank: int) -> str:
    return f"relume-{token}-{rank:05}.safetensors"


def pending_name(token: str) -> str:
    return f"relume-{token}.pending"


def token_of(name: str) -> str | None:
    found = _OURS.fullmatch(name)
    return found[1] if found else None


def is_pending(name: str) -> bool:
    return name.endswith(".pending")


def is_sealed(head: bytes) -> bool:
    """Say whether a file starts as every version of a manifest does."""
    return _SEAL.match(head) is not None
