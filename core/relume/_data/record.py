"""A checkpoint without its data: a tree of built-in containers, plain values and leaves."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from relume._data.kinds import imported_class
from relume._data.leaf import Leaf
from relume._data.paths import Keys
from relume._data.values import CONTAINERS, IMMUTABLE, entries, is_plain, remake

Resize = Literal["first", "ask", "never"]
"""With another number of ranks: take the first rank's value, ask the user, or always refuse."""


class Fields(dict[Any, Any]):
    """The named parts of an object. They are matched by key, and united across ranks."""

    kind: str = ""
    """The module and name of the object's class. The core sets it on a `Branch`'s content.

    It is spelt `module:name`.
    """
    optional: frozenset[str] = frozenset()
    """The keys that only one side of a restore may have, such as those that an older release did
    not store. One that the checkpoint lacks keeps the target's value, and is listed as kept. One
    that the target lacks is not read, with a warning where another key would be an error.
    One that is per rank keeps the target's value, with a warning, on another number of ranks."""
    notes: dict[str, Any] | None = None
    """JSON that the framework gets back with the saved fields. Of several ranks', the first's.

    Under "settings" it may give, by name, the text of each attribute that is not restored, such as
    a static field. A restore warns of those that both sides have, and that differ.

    Under "aside" it may list keys that the framework's own loading would refuse. `load` and a flat
    file of weights go without them.
    """

    def imported_class(self) -> type | None:
        """Give the object's class, if it is imported. A file never causes an import."""
        found = imported_class(self.kind)
        return found if isinstance(found, type) else None


@dataclass(slots=True, eq=False)
class Ranked:
    """A part of the tree that is kept for each rank of a job of `size` ranks."""

    values: dict[int, Any]
    """The tree that each rank saved here, by rank."""
    size: int
    """The number of ranks that the job had."""
    resize: Resize
    """What another number of ranks gets, as in `Branch.per_rank`."""

    @property
    def first(self) -> Any:
        """The value of the lowest rank that has one."""
        return self.values[min(self.values)]


def variant_name(path: str, rank: int | None) -> str:
    # Spelling escapes every percent sign, so no path can look like this.
    return path if rank is None else f"{path}%rank{rank}"


def nest(values: Mapping[Keys, object] | Iterable[tuple[Keys, object]]) -> Fields:
    """Arrange values by parameter ID, so that each one's path ends with that ID."""
    root = Fields()
    for keys, value in dict(values).items():
        node = root
        for key in keys[:-1]:
            node = node.setdefault(key, Fields())
        node[keys[-1]] = value
    return root


def dig(tree: Any, keys: Keys, default: Any = None) -> Any:
    """Look up an ID in a tree that `nest` made."""
    for key in keys:
        if not isinstance(tree, dict) or key not in tree:
            return default
        tree = tree[key]
    return tree


def without_asides(tree: Any) -> Any:
    """Copy a saved tree without the parts that its notes set aside."""
    if type(tree) is Ranked:
        values = {rank: without_asides(part) for rank, part in tree.values.items()}
        return Ranked(values, tree.size, tree.resize)
    if type(tree) is not Fields and (type(tree) not in CONTAINERS or is_plain(tree)):
        return tree
    aside = tree.notes.get("aside") if type(tree) is Fields and tree.notes else None
    left_out = aside if isinstance(aside, list) else ()
    parts = {key: without_asides(part) for key, part in entries(tree) if key not in left_out}
    return remake(tree, parts)


def materialise(tree: Any, value_of: Callable[[Leaf], object]) -> Any:
    """Copy a saved tree into built-in containers, with the first rank's values.

    Each leaf becomes `value_of(leaf)`, and each object a dict of its fields.
    """
    kind = type(tree)
    if kind in IMMUTABLE:
        return tree
    if kind is Leaf:
        return value_of(tree)
    if kind is Ranked:
        return materialise(tree.first, value_of)
    if kind is not Fields and kind not in CONTAINERS:
        return copy(tree) if kind in (bytearray, np.ndarray) else tree
    children = {key: materialise(child, value_of) for key, child in entries(tree)}
    return children if kind is Fields else remake(tree, children)


@dataclass(eq=False)
class Record:
    """All that a checkpoint says, apart from the values of its arrays."""

    tree: Any
    """The saved state, with a `Leaf` for each array and `Fields` for each object."""
    leaves: dict[str, Leaf]
    """Every leaf by name, those of all ranks included."""
    metadata: Any = field(default_factory=dict)
    """What was saved as `metadata=`."""
    foreign: bool = False
    """True if the file does not keep the contract, so that its names are matched loosely."""
    identity: str = ""
    """The manifest's checksum, for a record that was read from one."""

    @property
    def stored(self) -> list[Leaf]:
        """The leaves that have data of their own, being neither tied to another nor omitted."""
        leaves = self.leaves.values()
        return [leaf for leaf in leaves if leaf.tied_to is None and leaf.fingerprint is None]

    def owner(self, leaf: Leaf) -> Leaf:
        """Give the leaf under which this one's data is stored."""
        return leaf if leaf.tied_to is None else self.leaves[leaf.tied_to]
