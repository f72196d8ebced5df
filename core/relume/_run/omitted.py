"""Omitted leaves must stay as they are, or no base on disk would fit the new checkpoint."""

from contextlib import suppress

import msgspec

from relume import _api as relume
from relume._data.digests import fingerprint
from relume._data.errors import listing
from relume.plugin import Box, Location, Snapshot, Team

Parts = list[tuple[str, bool, list[tuple[Box, int]]]]
"""For each omitted leaf: its path, whether it spans ranks, and the fingerprint of each box."""
_NAMED = 20


def gather_parts(snapshot: Snapshot, team: Team) -> list[Parts]:
    """Give rank 0 each rank's parts, and the others none."""
    gathered = team.gather("omitted", [msgspec.msgpack.encode(_parts_of(snapshot))])
    return [msgspec.msgpack.decode(text, type=Parts) for (text,) in gathered]


def _parts_of(snapshot: Snapshot) -> Parts:
    leaves = [(snapshot.record.leaves[name], sums) for name, sums in snapshot.partials.items()]
    return [
        (leaf.path, leaf.array.distributed, list(zip(leaf.array.boxes, sums, strict=True)))
        for leaf, sums in leaves
        if leaf.array
    ]


def refuse_changes(by_rank: list[Parts], earlier: Location) -> None:
    """Compare with an earlier checkpoint, whatever its sharding was."""
    before: dict[str, set[str]] = {}
    with suppress(relume.CorruptError), relume.open(earlier) as checkpoint:
        for leaf in checkpoint.record.leaves.values():
            if leaf.fingerprint:
                before.setdefault(leaf.path, set()).add(leaf.fingerprint)
    arrays: dict[tuple[str, int | None], set[tuple[Box, int]]] = {}
    for rank, parts in enumerate(by_rank):
        for path, distributed, boxes in parts:
            arrays.setdefault((path, None if distributed else rank), set()).update(boxes)
    changed = sorted(
        {
            path
            for (path, _), boxes in arrays.items()
            if path in before and fingerprint(part for _, part in boxes) not in before[path]
        }
    )
    if changed:
        raise relume.ContractError(
            f"omitted, but changed since {earlier} was saved: {listing(changed, _NAMED)}. "
            "The new values would be stored nowhere; save without omit="
        )
