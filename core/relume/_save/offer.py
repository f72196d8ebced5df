"""What each rank tells the others of its snapshot.

Its tree goes as typed parts, which are equal on two ranks exactly when the ranks can share them.
"""

from __future__ import annotations

from typing import Any, Literal

import msgspec
from msgspec import Struct

from relume._data.boxes import Box
from relume._data.leaf import Leaf
from relume._data.record import Ranked, Resize
from relume._data.values import SEQUENCES, is_plain
from relume._formats.codec import LeafJson, container_extras, encode, leaf_json
from relume._ranks.team import Team
from relume._save.replicas import digests_of_copies
from relume._save.snapshot import Snapshot


class Value(Struct, array_like=True, tag=0, gc=False):
    """A plain value, or a list of them. Its JSON tells 1 from 1.0, and takes NaN for NaN."""

    json: bytes


class ArrayPart(Struct, array_like=True, tag=1, gc=False):
    """A leaf, and what this rank has of it."""

    leaf: LeafJson
    holding: Literal["copy", "shards", "nothing"]
    """A copy of its own; or, of one array across ranks, some shards or none."""
    digest: str | None
    """Of a copy's values. Two ranks' copies are one leaf if this is equal."""
    omitted: bool


class Container(Struct, array_like=True, tag=2, gc=False):
    """A mapping, or a sequence that is not plain. `tag` and `extras` are as in the manifest."""

    tag: str
    keys: list[bytes] | None
    """The JSON of each key, or None for a sequence."""
    children: list[Part]
    extras: list[Any]
    indivisible: bool
    """An object loads this as a whole, so it must not gain parts from other ranks."""


class PerRankPart(Struct, array_like=True, tag=3, gc=False):
    """A value that is kept for each of `ranks`, in a job of `size`."""

    ranks: list[int]
    children: list[Part]
    size: int
    resize: Resize


Part = Value | ArrayPart | Container | PerRankPart


class Offer(Struct, array_like=True):
    """One rank's message. Most ranks send the same tree and names, which are then decoded once."""

    tree: bytes
    """A `Part`."""
    names: bytes
    """The names of the leaves that have an array on this rank."""
    boxes: bytes
    """The boxes that it holds of each of those."""
    partials: dict[str, list[int]]
    used_patterns: list[str]


decode_tree = msgspec.msgpack.Decoder(Part).decode
decode_names = msgspec.msgpack.Decoder(list[str]).decode
decode_boxes = msgspec.msgpack.Decoder(list[tuple[Box, ...]]).decode


def make_offer(snapshot: Snapshot, team: Team, used_patterns: list[str]) -> Offer:
    record = snapshot.record
    arrays = {name: leaf.array for name, leaf in record.leaves.items() if leaf.array}
    return Offer(
        tree=msgspec.msgpack.encode(_Parts(snapshot, team).of(record.tree)),
        names=msgspec.msgpack.encode(list(arrays)),
        boxes=msgspec.msgpack.encode([array.boxes for array in arrays.values()]),
        partials=snapshot.partials,
        used_patterns=used_patterns,
    )


class _Parts:
    """Turns one snapshot's tree into parts. It reads an array once, however many names it has."""

    def __init__(self, snapshot: Snapshot, team: Team) -> None:
        self._snapshot, self._team = snapshot, team
        self._per_rank = {id(node) for node in snapshot._per_rank}
        self._digests = digests_of_copies(snapshot.record.leaves.values())

    def of(self, node: Any) -> Part:
        if type(node) is Leaf:
            return self._array(node)
        if type(node) is Ranked:
            children = [self.of(child) for child in node.values.values()]
            if id(node) in self._per_rank:
                return PerRankPart([self._team.rank], children, self._team.size, node.resize)
            return PerRankPart(list(node.values), children, node.size, node.resize)
        if isinstance(node, dict):
            return self._container(node, [_json(key) for key in node], node.values())
        if type(node) in SEQUENCES and not is_plain(node):
            return self._container(node, None, node)
        return Value(_json(node))

    def _container(self, node: Any, keys: list[bytes] | None, children: Any) -> Container:
        return Container(
            tag=type(node).__name__,
            keys=keys,
            children=[self.of(child) for child in children],
            extras=container_extras(node),
            indivisible=id(node) in self._snapshot._indivisible,
        )

    def _array(self, leaf: Leaf) -> ArrayPart:
        owner, described = self._snapshot.record.owner(leaf), leaf_json(leaf)
        described.checksum = None
        if owner.array is None:
            # It came omitted from another checkpoint, so its fingerprint is already whole.
            return ArrayPart(described, "copy", digest=None, omitted=True)
        # So far a fingerprint covers this rank's boxes alone.
        described.fingerprint = None
        if owner.array.distributed:
            holding: Literal["shards", "nothing"] = "shards" if owner.array.boxes else "nothing"
            return ArrayPart(described, holding, digest=None, omitted=leaf.omitted)
        return ArrayPart(described, "copy", digest=self._digests[owner], omitted=leaf.omitted)


def _json(value: object) -> bytes:
    return msgspec.json.encode(encode(value))
