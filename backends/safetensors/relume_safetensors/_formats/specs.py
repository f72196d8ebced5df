"""Declares the two formats, and recognises each by its content."""

import re

from relume.plugin import FormatSpec, Location
from relume_safetensors._formats.relume.names import MANIFEST, is_pending, token_of
from relume_safetensors._formats.safetensors.folder import INDEX_SUFFIX, files_by_rank, main_file

_CERTAIN, _LIKELY, _POSSIBLE = 100, 60, 5
_JSON_START = re.compile(rb'\{\s*(?:["}]|\Z)(?!\0)')
"""A brace alone would not do: a file of 64-bit tokens often has one there, and then zeros."""


def _recognise_relume(location: Location) -> int:
    if any(map(token_of, location.names)):
        return _CERTAIN
    if MANIFEST not in location.names:
        return 0
    # A checkpoint of plain values has no data file. Other programs also write a manifest.json.
    head = (location / MANIFEST).head
    return _CERTAIN if len(location.names) == 1 or b'"checksum"' in head or b'"tree"' in head else 0


def _is_debris(location: Location) -> bool:
    """Whole data with no pending file beside it may be a checkpoint that has lost its manifest."""
    files = [name for name in location.names if token_of(name)]
    if not files or MANIFEST in location.names:
        return False
    unfinished = {token_of(name) for name in files if is_pending(name)}
    rest = [location / name for name in files if token_of(name) not in unfinished]
    return not any(map(_recognise_safetensors, rest))


def _recognise_safetensors(location: Location) -> int:
    if location.names:
        return _LIKELY if main_file(location) or files_by_rank(location) else 0
    head = location.head
    is_lfs_pointer = head.startswith(b"version ")
    if location.name.endswith(INDEX_SUFFIX) and head and not is_lfs_pointer:
        return _LIKELY
    # A file starts with its header's length in 8 bytes, of which the highest are zero.
    has_length, has_header = head[5:8] == b"\0\0\0", head[8:9] == b"{"
    if has_length and _JSON_START.match(head, 8):
        return _LIKELY
    # A damaged start should still be reported as damage. Text has no zeros.
    has_either = has_length or (has_header and b"\0" in head[:8])
    has_words = b'"data_offsets"' in head[:512] or head[9:].startswith(b'"__metadata__"')
    return _POSSIBLE if has_either and has_words else 0


FORMATS = (
    FormatSpec(
        name="relume",
        factory="relume_safetensors._formats.relume.format:RelumeFormat",
        capabilities=frozenset(
            {"write", "overwrite", "contract", "checksums", "sharded", "remote"}
        ),
        recognise=_recognise_relume,
        packs=True,
        is_debris=_is_debris,
        is_name_of_a_save=lambda name: token_of(name) is not None,
        writes_by_share=True,
    ),
    FormatSpec(
        name="safetensors",
        factory="relume_safetensors._formats.safetensors.format:SafetensorsFormat",
        capabilities=frozenset({"write", "overwrite", "checksums", "remote"}),
        recognise=_recognise_safetensors,
        suffixes=(".safetensors",),
    ),
)
