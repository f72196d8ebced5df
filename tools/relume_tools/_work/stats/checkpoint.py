"""Measures one checkpoint's floating-point arrays, and how far they are from an earlier one's."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from relume import Leaf
from relume.plugin import Record, spell
from relume_tools._state.arrays import is_inexact, parts_of, read, widened
from relume_tools._state.counterparts import Counterparts
from relume_tools._state.items import holds_weights
from relume_tools._state.prefixes import is_under
from relume_tools._state.sizes import Advance
from relume_tools._state.trees import flatten
from relume_tools._work.stats.tally import Tally


@dataclass(frozen=True)
class Selection:
    """Which leaves to measure, and how to group them."""

    prefixes: list[str]
    """Empty for all."""
    depth: int

    def covers(self, leaf: Leaf) -> bool:
        return not self.prefixes or any(is_under(leaf.keys, text) for text in self.prefixes)

    def group_of(self, leaf: Leaf) -> str:
        """Give the first `depth` levels of a leaf's path, where a dot starts a level too."""
        keys: list[object] = []
        room = self.depth
        for key in leaf.keys:
            if room <= 0:
                break
            parts = key.split(".") if isinstance(key, str) else []
            keys.append(".".join(parts[:room]) if parts else key)
            room -= len(parts) or 1
        return spell(keys) or "/"


@dataclass(frozen=True)
class Measures:
    """What one checkpoint holds. Each sum has tied leaves once, and the values of every rank."""

    total: Tally
    weights: Tally
    items: dict[str, Tally]
    leaves: dict[str, Tally]
    with_nan: list[str]
    with_inf: list[str]
    """Buffers and scalars are left out: a mask or a best loss so far is infinite by design."""
    plain_nans: list[str]
    """The paths of NaNs that are plain values, and no arrays."""
    omitted: int


def bytes_to_measure(record: Record, selection: Selection) -> int:
    return sum(leaf.nbytes for leaf in {record.owner(one) for one in _chosen(record, selection)})


def _chosen(record: Record, selection: Selection) -> list[Leaf]:
    floating = (leaf for leaf in record.leaves.values() if is_inexact(leaf.dtype))
    return [leaf for leaf in floating if selection.covers(leaf) and not leaf.omitted]


def measure(
    record: Record, before: Record | None, selection: Selection, advance: Advance
) -> Measures:
    chosen = _chosen(record, selection)
    earlier = Counterparts(before.leaves.values() if before else ())
    tallies: dict[Leaf, Tally] = {}
    groups: dict[str, list[Leaf]] = {}
    for leaf in chosen:
        groups.setdefault(selection.group_of(leaf), []).append(leaf)
        if (owner := record.owner(leaf)) not in tallies:
            tallies[owner] = _tally(owner, earlier.of(leaf), advance)

    def summed(leaves: Iterable[Leaf]) -> Tally:
        total = Tally()
        for owner in dict.fromkeys(map(record.owner, leaves)):
            total.merge(tallies[owner])
        return total

    is_weight = holds_weights(record.tree)
    by_name = {leaf.name: tallies[record.owner(leaf)] for leaf in chosen}
    never_infinite = [leaf for leaf in chosen if leaf.shape and leaf.role != "buffer"]
    return Measures(
        total=summed(chosen),
        weights=summed(leaf for leaf in chosen if is_weight(leaf.keys, leaf)),
        items={name: summed(leaves) for name, leaves in groups.items()},
        leaves=by_name,
        with_nan=[name for name, tally in by_name.items() if tally.nan],
        with_inf=[leaf.name for leaf in never_infinite if by_name[leaf.name].inf],
        plain_nans=[] if selection.prefixes else _plain_nans(record),
        omitted=sum(leaf.omitted and selection.covers(leaf) for leaf in record.leaves.values()),
    )


def _tally(leaf: Leaf, before: Leaf | None, advance: Advance) -> Tally:
    if before and (before.omitted or before.shape != leaf.shape or not is_inexact(before.dtype)):
        before = None
    tally = Tally()
    for box in parts_of(leaf):
        tally.add(widened(read(leaf, box)), widened(read(before, box)) if before else None)
        advance(box.size * leaf.dtype.itemsize)
    return tally


def _plain_nans(record: Record) -> list[str]:
    return [
        spell(keys)
        for keys, value in flatten(record.tree)
        if isinstance(value, float | np.floating) and np.isnan(value)
    ]
