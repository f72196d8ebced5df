"""`relume inspect`: what a checkpoint holds, from its record alone."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf, prod
from typing import Any

from relume import Checkpoint, Leaf
from relume.plugin import Keys, Ranked, spell
from relume_tools import _terminal as terminal
from relume_tools._items import holds_weights, is_ema, is_training, items
from relume_tools._terminal import array_type, brief, count, plural, size
from relume_tools._trees import children, first_rank, flatten, label, leaves

_ROWS_ON_A_TERMINAL = 30
_DEEPEST_FITTED = 10
_RUN_NOTES = "relume.run"


@dataclass
class Row:
    keys: Keys
    name: str
    value: Any
    ranks: int = 1
    """For how many ranks it is saved."""
    below: list["Row"] = field(default_factory=list)

    @property
    def length(self) -> int:
        return 1 + sum(row.length for row in self.below)


def _row(keys: Keys, name: str, node: Any, depth: float) -> Row:
    ranks = len(node.values) if isinstance(node, Ranked) else 1
    row = Row(keys, name, first_rank(node), ranks)
    if depth < 1 or not (not keys or isinstance(row.value, dict) or leaves(node)):
        return row
    groups: dict[str, dict[str, Any]] = {}
    for key, child in children(node).items():
        parts = key.split(".") if isinstance(key, str) and depth < inf else [key]
        if len(parts) <= depth:
            row.below.append(_row((*keys, key), spell([key]), child, depth - len(parts)))
            continue
        # A dot is a boundary too, so names that go deeper than asked are summed up.
        stem = ".".join(parts[: int(depth)])
        if stem not in groups:
            groups[stem] = {}
            row.below.append(Row((*keys, stem), f"{spell([stem])}.*", groups[stem]))
        groups[stem][key] = child
    return row


def _fitted(tree: Any) -> tuple[Row, bool]:
    """Give the deepest view of the weights that fits a screen, and say if it is the whole."""
    if (whole := _row((), "", tree, inf)).length <= _ROWS_ON_A_TERMINAL:
        return whole, True
    folded = {(key,) for key, item in children(tree).items() if is_training(key, item)}
    root = _row((), "", tree, 1)
    for depth in range(2, _DEEPEST_FITTED):
        deeper = _row((), "", tree, depth)
        for row in deeper.below:
            row.below = [] if row.keys in folded else row.below
        if deeper.length > _ROWS_ON_A_TERMINAL:
            break
        root = deeper
    return root, root.length == whole.length


def _distinct(found: list[Leaf]) -> list[Leaf]:
    return list({leaf.tied_to or leaf.name: leaf for leaf in found}.values())


def _elements(found: list[Leaf]) -> int:
    return sum(prod(leaf.shape) for leaf in _distinct(found))


def _stored(found: list[Leaf]) -> int:
    return sum(leaf.nbytes for leaf in _distinct(found) if not leaf.omitted)


def _marks(row: Row, found: list[Leaf]) -> str:
    marks = []
    if isinstance(leaf := row.value, Leaf):
        marks += {True: ["trainable"], False: ["frozen"], None: []}[leaf.trainable]
        marks = ["buffer"] if leaf.role == "buffer" else marks
        marks += ["tied"] * (leaf.tied_to is not None)
        marks += [f"sharded x{leaf.shards}"] * (leaf.shards > 1) + ["omitted"] * leaf.omitted
    elif not row.below and found:
        known = [leaf for leaf in found if leaf.trainable is not None and leaf.role != "buffer"]
        if training := [leaf for leaf in known if leaf.trainable]:
            some = f"{count(_elements(training))} " * (len(training) < len(known))
            marks.append(f"{some}trainable")
        marks += ["frozen"] * bool(known and not training)
        marks += ["tied"] * any(leaf.tied_to for leaf in found)
        marks += ["sharded"] * any(leaf.shards > 1 for leaf in found)
        marks += ["omitted"] * any(leaf.omitted for leaf in found)
    return ", ".join(marks + [f"per rank x{row.ranks}"] * (row.ranks > 1))


def describe(value: Any, limit: int = 40) -> str:
    if isinstance(value, Leaf):
        return array_type(value)
    if found := leaves(value):
        return plural(len(found), "array")
    if children(value) and (isinstance(value, dict) or len(brief(value, limit + 1)) > limit):
        return plural(sum(1 for _ in flatten(value)), "value")
    return "{}" if isinstance(value, dict) else brief(value, limit)


def _lines(rows: list[Row], indent: str | None) -> Iterator[list[str]]:
    drawn = terminal.can_draw()
    for row in rows:
        is_last = row is rows[-1]
        twig, trunk = (("└ ", "  ") if is_last else ("├ ", "│ ")) if drawn else ("  ", "  ")
        found = list(leaves(row.value).values())
        numbers = [count(_elements(found)), size(_stored(found))] if found else ["", ""]
        name = row.name if indent is None else indent + twig + row.name
        yield [name, describe(row.value, 20 if drawn else 60), *numbers, _marks(row, found)]
        yield from _lines(row.below, "" if indent is None else indent + trunk)


def _ties(rows: list[Row]) -> Iterator[str]:
    for row in rows:
        if isinstance(row.value, Leaf) and row.value.tied_to is not None:
            yield f"{row.value.path} is tied to {row.value.tied_to}."
        yield from _ties(row.below)


def _totals(checkpoint: Checkpoint) -> dict[str, Any]:
    record = checkpoint.record
    found = leaves(record.tree)
    is_weight = holds_weights(record.tree)
    weights = [leaf for keys, leaf in found.items() if is_weight(keys, leaf)]
    emas = [item for keys, item in items(record.tree) if is_ema(keys[-1], item)]
    averages = set(leaves(emas).values())
    weights = [leaf for leaf in weights if leaf not in averages] or weights
    parameters = [leaf for leaf in weights if leaf.role == "parameter"] or weights
    known = any(leaf.trainable is not None for leaf in parameters)
    return {
        "arrays": len(found),
        "bytes": sum(leaf.nbytes for leaf in record.stored),
        "parameters": _elements(parameters),
        "trainable": _elements([leaf for leaf in parameters if leaf.trainable]) if known else None,
    }


def _as_json(row: Row) -> dict[str, Any]:
    found = list(leaves(row.value).values())
    entry: dict[str, Any] = {"path": label(row.keys), "ranks": row.ranks}
    if found:
        entry |= {"arrays": len(found), "elements": _elements(found), "bytes": _stored(found)}
    if isinstance(leaf := row.value, Leaf):
        entry |= {"shape": leaf.shape, "dtype": str(leaf.dtype)}
        for name in ("role", "trainable", "tied_to", "shards", "omitted"):
            entry[name] = getattr(leaf, name)
    elif row.below:
        entry["items"] = [_as_json(child) for child in row.below]
    elif not found:
        entry["value"] = row.value
    return entry


def inspect(checkpoint: Checkpoint, depth: int | None, as_json: bool) -> None:
    tree, totals, is_whole = checkpoint.record.tree, _totals(checkpoint), True
    if depth is None and terminal.is_terminal() and not as_json:
        root, is_whole = _fitted(tree)
    else:
        root = _row((), "", tree, depth or inf)
    rows = root.below or [Row((), "/", root.value, root.ranks)]
    if as_json:
        about = {"path": checkpoint.path, "format": checkpoint.format}
        listed = [_as_json(row) for row in rows]
        terminal.print_json(about | {"metadata": checkpoint.metadata, **totals, "items": listed})
        return
    terminal.say(f"{terminal.place(checkpoint.path)} ({checkpoint.format})", bold=True)
    summary = f"{plural(totals['arrays'], 'array')}, {size(totals['bytes'])}"
    summary += f", {count(totals['parameters'])} parameters" * (totals["parameters"] > 1)
    if totals["trainable"] is not None:
        summary += f" ({count(totals['trainable'])} trainable)"
    terminal.say(summary)
    if metadata := {k: v for k, v in children(checkpoint.metadata).items() if k != _RUN_NOTES}:
        terminal.say("metadata: " + ", ".join(f"{k}={describe(v)}" for k, v in metadata.items()))
    terminal.say()
    heading = ["item", "holds", "count", "size", ""]
    terminal.print_table([heading, *_lines(rows, None)], "<<>><", header=True, last_needs=15)
    notes = list(_ties(rows)) + ["For more, pass --depth N, or pipe the output."] * (not is_whole)
    for note in [""] * bool(notes) + notes:
        terminal.say(note, dim=True)
