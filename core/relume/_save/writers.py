"""Gives each box exactly one writer. A leaf's `boxes` then say what this rank writes."""

from relume._data.balance import Balance
from relume._data.record import Record
from relume._save.holders import Holders, require_tiling


def assign_writers(record: Record, holders: Holders, rank: int, size: int) -> None:
    """Spread the replicas evenly over their holders. Every rank comes to the same answer."""
    balance = Balance(size)
    for leaf in sorted(record.stored, key=lambda leaf: -leaf.nbytes):
        nbytes = leaf.nbytes // leaf.shards
        writers = {box: balance.assign(nbytes, ranks) for box, ranks in holders[leaf].items()}
        leaf.boxes = [box for box, writer in writers.items() if writer == rank]


def assign_only_writer(record: Record) -> None:
    """Have a rank that saves alone write everything, which it must therefore hold."""
    for leaf in record.leaves.values():
        if leaf.array and leaf.tied_to is None:
            boxes = leaf.array.boxes
            if len(boxes) != 1 or boxes[0].shape != leaf.shape:
                boxes = [box for box in boxes if box.size]
                require_tiling(leaf, boxes)
            leaf.boxes, leaf.shards = boxes, max(1, len(boxes))
