"""Leaves out the arrays that a framework's strict loading would refuse, such as a metric's sums."""

import warnings
from copy import copy
from dataclasses import replace
from typing import Any

from relume import InexactWarning
from relume.plugin import Fields, Keys, Leaf, Record, materialise, spell


def without_asides(record: Record) -> Record:
    """They are those that a `Fields` lists under "aside" in its notes. It warns of them."""
    places: set[Keys] = set()
    tree = _pruned(record.tree, (), places)
    if not places:
        return record
    leaves = {
        name: leaf
        for name, leaf in record.leaves.items()
        if places.isdisjoint(leaf.keys[:depth] for depth in range(len(leaf.keys) + 1))
    }
    if any(record.owner(leaf).name not in leaves for leaf in leaves.values()):
        return record  # The state holds one of those arrays under a name of its own too.
    warnings.warn(
        f"{sorted(map(spell, places))} are left out, since a strict load_state_dict would refuse "
        "them; use the default format to keep them",
        InexactWarning,
        stacklevel=2,
    )
    return replace(record, tree=tree, leaves=leaves)


def _pruned(tree: Any, keys: Keys, places: set[Keys]) -> Any:
    if type(tree) in (list, tuple):
        return type(tree)(_pruned(part, (*keys, n), places) for n, part in enumerate(tree))
    if not isinstance(tree, dict):
        return tree
    aside = (tree.notes or {}).get("aside") if type(tree) is Fields else None
    pruned = copy(tree)
    for key, part in tree.items():
        if isinstance(aside, list) and key in aside and _has_arrays(part):
            places.add((*keys, key))
            del pruned[key]
        elif type(part) is not Leaf:
            pruned[key] = _pruned(part, (*keys, key), places)
    return pruned


def _has_arrays(tree: Any) -> bool:
    leaves: list[Leaf] = []
    materialise(tree, leaves.append)
    return bool(leaves)
