"""Which ranks hold each box of a united record, and what follows from that."""

from collections.abc import Sequence

import numpy as np

from relume._data.boxes import Box, tiles
from relume._data.digests import fingerprint
from relume._data.errors import UnsupportedError
from relume._data.leaf import Leaf
from relume._data.record import Record, variant_name
from relume._save.offer import decode_layout

Holders = dict[Leaf, dict[Box, list[int]]]
"""For each leaf that owns data: its boxes that are not empty, and the ranks that hold each."""


def leaf_of_rank(record: Record, path: str, rank: int) -> Leaf:
    """Give the leaf that a rank's array has become: its own, or else the one that ranks share."""
    return record.leaves.get(variant_name(path, rank)) or record.leaves[path]


def find_holders(record: Record, layouts: Sequence[bytes]) -> Holders:
    """Give the holders. The record gains what only they can tell: ties, shards and fingerprints."""
    holders: Holders = {}
    partials: dict[Leaf, set[tuple[Box, int]]] = {}
    per_rank = {leaf.path for leaf in record.leaves.values() if leaf.name != leaf.path}
    for rank, layout in enumerate(map(decode_layout, layouts)):
        for name, boxes in zip(layout.names, layout.boxes, strict=True):
            leaf = leaf_of_rank(record, name, rank) if name in per_rank else record.leaves[name]
            if leaf.tied_to is not None:
                leaf.tied_to = leaf_of_rank(record, record.owner(leaf).path, rank).name
                continue
            if name in layout.partials:
                sums = zip(boxes, layout.partials[name], strict=True)
                partials.setdefault(leaf, set()).update(sums)
            ranks_by_box = holders.setdefault(leaf, {})
            for box in boxes:
                if 0 not in box.shape:
                    ranks_by_box.setdefault(box, []).append(rank)

    for leaf, ranks_by_box in holders.items():
        require_tiling(leaf, list(ranks_by_box))
        leaf.shards = max(1, len(ranks_by_box))
    for leaf, parts in partials.items():
        leaf.fingerprint = fingerprint(partial for _, partial in parts)
    for leaf in record.leaves.values():
        leaf.fingerprint = record.owner(leaf).fingerprint
    return holders


def require_tiling(leaf: Leaf, boxes: Sequence[Box]) -> None:
    if not leaf.nbytes or (len(boxes) == 1 and boxes[0] == Box.whole(leaf.shape)):
        return
    table = np.array([box.offset + box.shape for box in boxes], np.int64)
    table = table.reshape(len(boxes), 2, len(leaf.shape))
    if not tiles(leaf.shape, table[:, 0], table[:, 1]):
        raise UnsupportedError(
            f"{leaf.path}: its {len(boxes)} shards do not tile {list(leaf.shape)}. Save from every "
            "rank that holds a part of it, with the same layout on each"
        )
