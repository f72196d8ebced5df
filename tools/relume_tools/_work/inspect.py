"""Outlines what a checkpoint holds, from its record alone."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf, prod
from typing import Any

from relume import Leaf
from relume.plugin import Keys, Ranked, Record, spell
from relume_tools._state.items import holds_weights, is_ema, is_training, items
from relume_tools._state.names import label
from relume_tools._state.trees import children, first_rank, leaves
from relume_tools._state.wording import count

_DEEPEST_FITTED = 9


@dataclass
class Row:
    """One line of an outline, with the lines under it. It is not changed once it is returned."""

    keys: Keys
    name: str
    value: Any
    ranks: int = 1
    """For how many ranks it is saved."""
    below: list["Row"] = field(default_factory=list)

    @property
    def length(self) -> int:
        return 1 + sum(row.length for row in self.below)

    def arrays(self) -> list[Leaf]:
        return list(leaves(self.value).values())


@dataclass(frozen=True)
class Totals:
    """The sums over a whole checkpoint. Parameters leave out optimizers and EMAs."""

    arrays: int
    bytes: int
    parameters: int
    trainable: int | None
    """None if the file does not say what trains."""


def outline(tree: Any, depth: int | None) -> Row:
    """Give the root's row, with so many levels of names under it, or with all."""
    return _row((), "", tree, depth or inf)


def _row(keys: Keys, name: str, node: Any, depth: float) -> Row:
    ranks = len(node.values) if isinstance(node, Ranked) else 1
    row = Row(keys, name, first_rank(node), ranks)
    if depth < 1:
        return row
    # Below the root, a list of plain values such as `(0.9, 0.999)` is one row.
    if keys and not isinstance(row.value, dict) and not leaves(node):
        return row
    groups: dict[str, dict[str, Any]] = {}
    for key, child in children(node).items():
        parts = key.split(".") if isinstance(key, str) and depth < inf else [key]
        if len(parts) <= depth:
            row.below.append(_row((*keys, key), spell([key]), child, depth - len(parts)))
            continue
        # A dot starts a level too: at depth 1, `blocks.0.w` and `blocks.1.w` are `blocks.*`.
        stem = ".".join(parts[: int(depth)])
        if stem not in groups:
            groups[stem] = {}
            row.below.append(Row((*keys, stem), f"{spell([stem])}.*", groups[stem]))
        groups[stem][key] = child
    return row


def fitted_outline(tree: Any, *, max_rows: int) -> tuple[Row, bool]:
    """Give the deepest view of the weights that fits, and say if it is the whole."""
    whole = outline(tree, None)
    if whole.length <= max_rows:
        return whole, True
    folded = {(key,) for key, item in children(tree).items() if is_training(key, item)}
    root = outline(tree, 1)
    for depth in range(2, _DEEPEST_FITTED + 1):
        deeper = outline(tree, depth)
        for row in deeper.below:
            if row.keys in folded:
                row.below = []
        if deeper.length > max_rows:
            break
        root = deeper
    return root, root.length == whole.length


def top_rows(root: Row) -> list[Row]:
    """Give the rows to list. The root has one of its own only if nothing is under it."""
    return root.below or [Row((), "/", root.value, root.ranks)]


def _distinct(arrays: list[Leaf]) -> list[Leaf]:
    """Keep one of each set of tied leaves."""
    return list({leaf.tied_to or leaf.name: leaf for leaf in arrays}.values())


def elements_in(arrays: list[Leaf]) -> int:
    return sum(prod(leaf.shape) for leaf in _distinct(arrays))


def bytes_in(arrays: list[Leaf]) -> int:
    return sum(leaf.nbytes for leaf in _distinct(arrays) if not leaf.omitted)


def marks(row: Row) -> Iterator[str]:
    """Give words such as `frozen` and `tied`. A row with others under it leaves those to them."""
    if isinstance(row.value, Leaf):
        yield from _marks_of_leaf(row.value)
    elif not row.below:
        yield from _marks_of_group(row.arrays())
    if row.ranks > 1:
        yield f"per rank x{row.ranks}"


def _marks_of_leaf(leaf: Leaf) -> Iterator[str]:
    if leaf.role == "buffer":
        yield "buffer"
    elif leaf.trainable is not None:
        yield "trainable" if leaf.trainable else "frozen"
    if leaf.tied_to is not None:
        yield "tied"
    if leaf.shards > 1:
        yield f"sharded x{leaf.shards}"
    if leaf.omitted:
        yield "omitted"


def _marks_of_group(arrays: list[Leaf]) -> Iterator[str]:
    known = [leaf for leaf in arrays if leaf.trainable is not None and leaf.role != "buffer"]
    trainable = [leaf for leaf in known if leaf.trainable]
    if trainable and len(trainable) < len(known):
        yield f"{count(elements_in(trainable))} trainable"
    elif trainable:
        yield "trainable"
    elif known:
        yield "frozen"
    if any(leaf.tied_to for leaf in arrays):
        yield "tied"
    if any(leaf.shards > 1 for leaf in arrays):
        yield "sharded"
    if any(leaf.omitted for leaf in arrays):
        yield "omitted"


def tied_leaves(rows: list[Row]) -> Iterator[Leaf]:
    """Give the leaves that have a row of their own and are tied to another."""
    for row in rows:
        if isinstance(row.value, Leaf) and row.value.tied_to is not None:
            yield row.value
        yield from tied_leaves(row.below)


def totals_of(record: Record) -> Totals:
    found = leaves(record.tree)
    is_weight = holds_weights(record.tree)
    weights = [leaf for keys, leaf in found.items() if is_weight(keys, leaf)]
    emas = [item for keys, item in items(record.tree) if is_ema(keys[-1], item)]
    averages = set(leaves(emas).values())
    # An EMA counts if it is all there is, and any weight counts if none is marked a parameter.
    weights = [leaf for leaf in weights if leaf not in averages] or weights
    parameters = [leaf for leaf in weights if leaf.role == "parameter"] or weights
    trainable = None
    if any(leaf.trainable is not None for leaf in parameters):
        trainable = elements_in([leaf for leaf in parameters if leaf.trainable])
    return Totals(
        arrays=len(found),
        bytes=sum(leaf.nbytes for leaf in record.stored),
        parameters=elements_in(parameters),
        trainable=trainable,
    )


def as_entry(row: Row) -> dict[str, Any]:
    """Give a row and those under it as plain data."""
    arrays = row.arrays()
    entry: dict[str, Any] = {"path": label(row.keys), "ranks": row.ranks}
    if arrays:
        entry |= {"arrays": len(arrays), "elements": elements_in(arrays), "bytes": bytes_in(arrays)}
    if isinstance(row.value, Leaf):
        entry |= {"shape": row.value.shape, "dtype": str(row.value.dtype)}
        for name in ("role", "trainable", "tied_to", "shards", "omitted"):
            entry[name] = getattr(row.value, name)
    elif row.below:
        entry["items"] = [as_entry(child) for child in row.below]
    elif not arrays:
        entry["value"] = row.value
    return entry
