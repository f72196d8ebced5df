"""What each rank tells rank 0 of its snapshot.

Its tree goes as typed parts, which are equal on two ranks exactly when the ranks can share them.
What changes from save to save is taken out of those, so that the rest need be sent only once.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from relume._data.boxes import Box
from relume._data.leaf import Leaf
from relume._data.record import Ranked, Resize
from relume._data.values import SEQUENCES, is_plain
from relume._formats.codec import LeafJson, container_extras, encode, leaf_json
from relume._ranks.team import Team
from relume._save.snapshot import Snapshot


class Value(Struct, array_like=True, tag=0, gc=False):
    """A plain value, or a list of them. Its JSON tells 1 from 1.0, and takes NaN for NaN."""

    json: bytes = b""


class ArrayPart(Struct, array_like=True, tag=1, gc=False):
    """A leaf, and what this rank has of it."""

    leaf: LeafJson
    holding: Literal["copy", "shards", "nothing"]
    """A copy of its own; or, of one array across ranks, some shards or none."""
    digest: bytes | None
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


class Layout(Struct, array_like=True):
    """The leaves that have an array on one rank, and the boxes that it holds of each."""

    names: list[str]
    boxes: list[tuple[Box, ...]]
    partials: dict[str, list[int]]


class Offer(NamedTuple):
    """One rank's message. Only `values` differ from one save of a steady run to the next."""

    skeleton: bytes
    """A `Part` with a blank for each value, each digest, and the rank's own number."""
    layout: bytes
    used_patterns: bytes
    values: list[bytes]
    """What goes in the blanks, in order."""

    @classmethod
    def of_parts(cls, parts: list[bytes]) -> Offer:
        return cls(parts[0], parts[1], parts[2], parts[3:])

    def parts(self) -> list[bytes]:
        return [self.skeleton, self.layout, self.used_patterns, *self.values]


decode_skeleton = msgspec.msgpack.Decoder(Part).decode
decode_layout = msgspec.msgpack.Decoder(Layout).decode


def make_offer(
    snapshot: Snapshot, digests: dict[Leaf, str], team: Team, used_patterns: list[str]
) -> Offer:
    record, parts = snapshot.record, _Parts(snapshot, digests, team)
    arrays = {name: leaf.array for name, leaf in record.leaves.items() if leaf.array}
    layout = Layout(list(arrays), [tuple(a.boxes) for a in arrays.values()], snapshot.partials)
    return Offer(
        skeleton=msgspec.msgpack.encode(parts.of(record.tree)),
        layout=msgspec.msgpack.encode(layout),
        used_patterns=msgspec.msgpack.encode(used_patterns),
        values=parts.values,
    )


class _Parts:
    """Turns one snapshot's tree into a skeleton, and collects what goes in its blanks."""

    def __init__(self, snapshot: Snapshot, digests: dict[Leaf, str], team: Team) -> None:
        self.values: list[bytes] = []
        self._snapshot, self._team = snapshot, team
        self._per_rank = {id(node) for node in snapshot._per_rank}
        self._digests = digests

    def of(self, node: Any) -> Part:
        if type(node) is Leaf:
            return self._array(node)
        if type(node) is Ranked:
            return self._ranked(node)
        if isinstance(node, dict):
            return self._container(node, [_json(key) for key in node], node.values())
        if type(node) in SEQUENCES and not is_plain(node):
            return self._container(node, None, node)
        self.values.append(_json(node))
        return Value()

    def _ranked(self, node: Ranked) -> PerRankPart:
        ranks, size = list(node.values), node.size
        if id(node) in self._per_rank:
            ranks, size = [], self._team.size
            self.values.append(b"%d" % self._team.rank)
        children = [self.of(child) for child in node.values.values()]
        return PerRankPart(ranks, children, size, node.resize)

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
        self.values.append(self._digests[owner].encode())
        return ArrayPart(described, "copy", digest=b"", omitted=leaf.omitted)


def _json(value: object) -> bytes:
    return msgspec.json.encode(encode(value))
