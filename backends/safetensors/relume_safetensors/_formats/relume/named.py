"""Weights that other libraries load by their own names, with no second copy in the folder.

A reader goes by offsets, so the names in a data file's header are free. Rank 0 writes such weights
to data files that hold nothing else, and one of the save's files leads the library to them.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from relume.plugin import Box, Leaf, Location, Record
from relume_safetensors._formats.relume.files.content import Content
from relume_safetensors._formats.relume.layout import Written
from relume_safetensors._formats.relume.share import Share
from relume_safetensors._formats.safetensors.folder import INDEX_SUFFIX

_KEY = "relume.weights"
_PREAMBLE = {"__metadata__": {"format": "pt"}}
"""What Hugging Face's loaders expect."""


@dataclass
class NamedWeights:
    """What rank 0 has written ahead of its share."""

    files: dict[str, Content]
    """The save's files, with those that lead to the weights."""
    leaves: list[str] = field(default_factory=list)
    """The names of the leaves that no rank has to write any more."""
    data: list[Written] = field(default_factory=list)


def write_named_weights(
    folder: Location,
    record: Record,
    files: Mapping[str, Content],
    share: Share,
    places: Iterator[Location],
) -> NamedWeights:
    """Write each set of weights that the metadata asks for, and that this rank holds whole."""
    requests = _requests(record.metadata)
    # A state that is saved again brings such files along, and they lead to the old data.
    written = NamedWeights({name: files[name] for name in files if name not in requests})
    for name, paths in requests.items():
        if weights := _whole_leaves(record, paths, taken=written.leaves):
            is_index = name.endswith(INDEX_SUFFIX)
            tensors = {key: (leaf, Box.whole(leaf.shape)) for key, leaf in weights.items()}
            data = share.store(tensors, _PREAMBLE, places, may_split=is_index)
            written.data += data
            written.leaves += [leaf.name for leaf in weights.values()]
            written.files[name] = _index(data, weights) if is_index else folder / data[0].file.name
    return written


def named_paths(metadata: Mapping[str, Any]) -> set[str]:
    """Give the paths of the leaves that rank 0 writes whole, whoever else holds them."""
    return {path for paths in _requests(metadata).values() for path in paths.values()}


def _requests(metadata: Any) -> dict[str, dict[str, str]]:
    with suppress(KeyError, TypeError, msgspec.ValidationError):
        return msgspec.convert(metadata[_KEY], dict[str, dict[str, str]])
    return {}


def _whole_leaves(record: Record, paths: dict[str, str], taken: list[str]) -> dict[str, Leaf]:
    """Give each name's leaf, or nothing unless every one has data that is whole and its own."""
    weights, seen = {}, set(taken)
    for name, path in paths.items():
        if path not in record.leaves:
            return {}
        leaf = weights[name] = record.owner(record.leaves[path])
        is_whole = leaf.array and leaf.shards == 1 and Box.whole(leaf.shape) in leaf.array.boxes
        if not is_whole or leaf.omitted or leaf.name in seen:
            return {}
        seen.add(leaf.name)
    return weights


def _index(data: list[Written], weights: dict[str, Leaf]) -> bytes:
    size = sum(leaf.nbytes for leaf in weights.values())
    homes = {name: written.file.name for written in data for name, _ in written.pieces}
    # An empty weight has no piece, and is in the last file.
    by_name = {key: homes.get(leaf.name, data[-1].file.name) for key, leaf in weights.items()}
    index = {"metadata": {"total_size": size}, "weight_map": by_name}
    return msgspec.json.format(msgspec.json.encode(index))
