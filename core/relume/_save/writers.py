"""Gives each box exactly one writer."""

from collections.abc import Sequence

import msgspec

from relume._data.balance import Balance
from relume._data.boxes import Box
from relume._data.record import Record
from relume._save.holders import find_holders, require_tiling

Share = dict[str, list[Box]]
"""The boxes that one rank writes, by the name of their leaf."""


class Assignment:
    """Who writes what. A steady run makes one, and uses it for as long as it fits."""

    def __init__(self, record: Record, layouts: Sequence[bytes]) -> None:
        self._layouts, self._leaves = layouts, _outline(record)
        holders, balance = find_holders(record, layouts), Balance(len(layouts))
        shares: list[Share] = [{} for _ in layouts]
        # Replicas are spread evenly over their holders, the largest first.
        for leaf in sorted(record.stored, key=lambda leaf: -leaf.nbytes):
            nbytes = leaf.nbytes // leaf.shards
            for box, ranks in holders[leaf].items():
                shares[balance.assign(nbytes, ranks)].setdefault(leaf.name, []).append(box)
        self.shares = [msgspec.msgpack.encode(share) for share in shares]
        self._learnt = [(x.tied_to, x.shards, x.fingerprint) for x in record.leaves.values()]

    def fits(self, record: Record, layouts: Sequence[bytes]) -> bool:
        return layouts == self._layouts and _outline(record) == self._leaves

    def complete(self, record: Record) -> None:
        """Give a record that fits what only the holders could tell."""
        for leaf, learnt in zip(record.leaves.values(), self._learnt, strict=True):
            leaf.tied_to, leaf.shards, leaf.fingerprint = learnt


def _outline(record: Record) -> list[object]:
    return [
        (leaf.name, leaf.shape, leaf.dtype, leaf.tied_to, leaf.fingerprint, leaf.shards)
        for leaf in record.leaves.values()
    ]


def assign_only_writer(record: Record) -> None:
    """Have a rank that saves alone write everything, which it must therefore hold."""
    for leaf in record.leaves.values():
        if leaf.array and leaf.tied_to is None:
            boxes = leaf.array.boxes
            if len(boxes) != 1 or boxes[0].shape != leaf.shape:
                boxes = [box for box in boxes if box.size]
                require_tiling(leaf, boxes)
            leaf.boxes, leaf.shards = boxes, max(1, len(boxes))
