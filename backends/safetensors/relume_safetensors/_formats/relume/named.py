"""Weights that other libraries load by their own names, with no second copy in the folder.

A reader goes by offsets, so the names in a data file's header are free. Rank 0 writes such weights
to a data file that holds nothing else, and one of the save's files leads the library to it.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from relume.plugin import Box, Leaf, Location, Record
from relume_safetensors._formats.relume.files.content import Content
from relume_safetensors._formats.relume.names import data_name
from relume_safetensors._formats.relume.reports import Report
from relume_safetensors._formats.relume.writer import write_named
from relume_safetensors._formats.safetensors.folder import INDEX_SUFFIX

_KEY = "relume.weights"


@dataclass
class NamedWeights:
    """What rank 0 has written ahead of its share."""

    files: dict[str, Content]
    """The save's files, with those that lead to the weights."""
    leaves: list[str] = field(default_factory=list)
    """The names of the leaves that no rank has to write any more."""
    reports: list[Report] = field(default_factory=list)


def write_named_weights(
    folder: Location, token: str, record: Record, files: Mapping[str, Content], *, ranks: int
) -> NamedWeights:
    """Write each set of weights that the metadata asks for, and that this rank holds whole."""
    requests = _requests(record)
    # A state that is saved again brings such files along, and they lead to the old data.
    written = NamedWeights({name: files[name] for name in files if name not in requests})
    for name, paths in requests.items():
        if weights := _whole_leaves(record, paths, taken=written.leaves):
            place = folder / data_name(token, ranks + len(written.reports))
            written.reports.append(write_named(place, weights))
            written.leaves += [leaf.name for leaf in weights.values()]
            written.files[name] = _index(place, weights) if name.endswith(INDEX_SUFFIX) else place
    return written


def _requests(record: Record) -> dict[str, dict[str, str]]:
    with suppress(KeyError, TypeError, msgspec.ValidationError):
        return msgspec.convert(record.metadata[_KEY], dict[str, dict[str, str]])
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


def _index(place: Location, weights: dict[str, Leaf]) -> bytes:
    size = sum(leaf.nbytes for leaf in weights.values())
    index = {"metadata": {"total_size": size}, "weight_map": dict.fromkeys(weights, place.name)}
    return msgspec.json.format(msgspec.json.encode(index))
