"""Unites the ranks' trees into one record.

What is equal on all ranks is stored once. Containers that differ are united part by part, so that
each stage of a pipeline adds its own layers. Anything else that differs is kept for each rank.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from relume._data.record import Record, Resize
from relume._formats.codec import Decoder, Json
from relume._save.offer import ArrayPart, Container, Offer, Part, PerRankPart, Value
from relume._save.skeletons import trees_of

ByRank = dict[int, Part]
"""What the ranks have at one path. A rank that has nothing there is left out."""


def unite(offers: Sequence[Offer]) -> Record:
    held = dict(enumerate(trees_of(offers)))
    decoder = Decoder()
    tree = decoder.decode(_as_json(_unite(held, len(offers), is_root=True)))
    return Record(tree, decoder.leaves)


def _unite(held: ByRank, size: int, *, is_root: bool = False) -> Part:
    # Ranks that sent the same tree share its parts, and one of them can speak for all.
    parts = list({id(part): part for part in held.values()}.values())
    # A rank that holds no part of an array has no say in what it is.
    parts = [part for part in parts if not _is_held_elsewhere(part)] or parts
    first = parts[0]
    if all(part == first for part in parts[1:]):
        return first
    if isinstance(first, ArrayPart) and all(_is_same_array(part, first) for part in parts[1:]):
        return first

    per_rank = [part for part in parts if isinstance(part, PerRankPart)]
    if len(per_rank) == len(parts):
        return _join_ranks(per_rank)
    containers = [part for part in parts if isinstance(part, Container)]
    if len(containers) == len(parts) and _can_unite_children(containers, is_root):
        return _unite_children(containers[0], held, size)
    return PerRankPart(list(held), list(held.values()), size, _resize_policy(parts))


def _is_held_elsewhere(part: Part) -> bool:
    return isinstance(part, ArrayPart) and part.holding == "nothing"


def _is_same_array(part: Part, first: ArrayPart) -> bool:
    """Equal arrays are one leaf even if their notes differ, as on their order in memory."""
    if not isinstance(part, ArrayPart):
        return False
    leaf = msgspec.structs.replace(part.leaf, notes=first.leaf.notes)
    return msgspec.structs.replace(part, leaf=leaf) == first


def _join_ranks(parts: list[PerRankPart]) -> PerRankPart:
    return PerRankPart(
        ranks=[rank for part in parts for rank in part.ranks],
        children=[child for part in parts for child in part.children],
        size=parts[0].size,
        resize=parts[0].resize,
    )


def _can_unite_children(containers: list[Container], is_root: bool) -> bool:
    first = containers[0]
    if any(
        (other.tag, other.indivisible) != (first.tag, first.indivisible) for other in containers
    ):
        return False
    # The shards of one array must meet, even inside an object that loads as a whole.
    if first.indivisible and all(array.holding == "copy" for array in _arrays(containers)):
        return False
    has_arrays = next(_arrays(containers), None) is not None
    if first.keys is None:
        return has_arrays and len({len(other.children) for other in containers}) == 1
    if first.tag in ("dict", "OrderedDict"):
        # A dict of plain values is replaced as a whole, so it must not gain other ranks' keys.
        return is_root or has_arrays or all(other.keys == first.keys for other in containers)
    return first.tag == "Fields" or (first.tag == "defaultdict" and has_arrays)


def _unite_children(first: Container, held: ByRank, size: int) -> Container:
    by_key: dict[Any, ByRank] = {}
    for rank, part in held.items():
        assert isinstance(part, Container)
        keys = range(len(part.children)) if part.keys is None else part.keys
        for key, child in zip(keys, part.children, strict=True):
            by_key.setdefault(key, {})[rank] = child
    return msgspec.structs.replace(
        first,
        keys=None if first.keys is None else list(by_key),
        children=[_unite(by_rank, size) for by_rank in by_key.values()],
    )


def _resize_policy(parts: list[Part]) -> Resize:
    if any(array.leaf.role == "gradient" for array in _arrays(parts)):
        return "never"
    if all(isinstance(part, ArrayPart) and part.leaf.role == "buffer" for part in parts):
        return "first"
    return "ask"


def _arrays(parts: Sequence[Part]) -> Iterator[ArrayPart]:
    for part in parts:
        if isinstance(part, ArrayPart):
            yield part
        elif not isinstance(part, Value):
            yield from _arrays(part.children)


def _as_json(part: Part) -> Json:
    """Give the form that a manifest has, from which the decoder names each leaf."""
    if isinstance(part, Value):
        return msgspec.json.decode(part.json)
    if isinstance(part, ArrayPart):
        return part.leaf
    children = [_as_json(child) for child in part.children]
    if isinstance(part, PerRankPart):
        return ["ranked", list(zip(part.ranks, children, strict=True)), part.size, part.resize]
    if part.keys is None:
        return [part.tag, children, *part.extras]
    keys = map(msgspec.json.decode, part.keys)
    return [part.tag, list(zip(keys, children, strict=True)), *part.extras]
