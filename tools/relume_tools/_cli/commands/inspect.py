"""`relume inspect`: shows what a checkpoint holds."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from relume import Checkpoint
from relume_tools._cli import terminal
from relume_tools._cli.options import (
    CHECKPOINT_HELP,
    Json,
    Trust,
    path_argument,
)
from relume_tools._state.files import open_newest
from relume_tools._state.trees import children
from relume_tools._state.wording import count, describe, plural, short_path, size

if TYPE_CHECKING:
    from relume_tools._work.inspect import Row, Totals

_ROWS_ON_A_TERMINAL = 30
_RUN_NOTES = "relume.run"
"""The key under which a run keeps its own notes in the metadata."""


def inspect(
    path: Annotated[str, path_argument("PATH", CHECKPOINT_HELP)],
    depth: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Show this many levels of names.")
    ] = None,
    as_json: Json = False,
    trust: Trust = False,
) -> None:
    """Show what a checkpoint holds, without reading its arrays."""
    with open_newest(path, trust=trust) as checkpoint:
        if as_json:
            _print_json(checkpoint, depth)
        else:
            _print_text(checkpoint, depth)


def _print_json(checkpoint: Checkpoint, depth: int | None) -> None:
    from relume_tools._work.inspect import as_entry, outline, top_rows, totals_of

    rows = top_rows(outline(checkpoint.record.tree, depth))
    terminal.print_json(
        {
            "path": checkpoint.path,
            "format": checkpoint.format,
            "metadata": checkpoint.metadata,
            **asdict(totals_of(checkpoint.record)),
            "items": [as_entry(row) for row in rows],
        }
    )


def _print_text(checkpoint: Checkpoint, depth: int | None) -> None:
    from relume_tools._work.inspect import fitted_outline, outline, tied_leaves, top_rows, totals_of

    tree = checkpoint.record.tree
    if depth is None and terminal.is_terminal():
        root, is_all_asked_for = fitted_outline(tree, max_rows=_ROWS_ON_A_TERMINAL)
    else:
        root, is_all_asked_for = outline(tree, depth), True
    rows = top_rows(root)
    _print_heading(checkpoint, totals_of(checkpoint.record))
    heading = ["item", "holds", "count", "size", ""]
    terminal.print_table([heading, *_lines(rows)], "<<>><", header=True, last_needs=15)
    notes = [f"{leaf.path} is tied to {leaf.tied_to}." for leaf in tied_leaves(rows)]
    if not is_all_asked_for:
        notes.append("For more, pass --depth N, or pipe the output.")
    if notes:
        terminal.say(dim=True)
    for note in notes:
        terminal.say(note, dim=True)


def _print_heading(checkpoint: Checkpoint, totals: "Totals") -> None:
    terminal.say(f"{short_path(checkpoint.path)} ({checkpoint.format})", bold=True)
    summary = f"{plural(totals.arrays, 'array')}, {size(totals.bytes)}"
    if totals.parameters > 1:
        summary += f", {count(totals.parameters)} parameters"
    if totals.trainable is not None:
        summary += f" ({count(totals.trainable)} trainable)"
    terminal.say(summary)
    metadata = children(checkpoint.metadata)
    shown = [f"{key}={describe(value)}" for key, value in metadata.items() if key != _RUN_NOTES]
    if shown:
        terminal.say("metadata: " + ", ".join(shown))
    terminal.say()


def _lines(rows: "list[Row]", indent: str | None = None) -> Iterator[list[str]]:
    """Give the table's cells for these rows and all under them. The top level has no `indent`."""
    from relume_tools._work.inspect import bytes_in, elements_in, marks

    can_draw = terminal.can_draw()
    for row in rows:
        if indent is None:
            before_name, indent_below = "", ""
        elif not can_draw:
            before_name, indent_below = indent + "  ", indent + "  "
        elif row is rows[-1]:
            before_name, indent_below = indent + "└ ", indent + "  "
        else:
            before_name, indent_below = indent + "├ ", indent + "│ "
        arrays = row.arrays()
        numbers = [count(elements_in(arrays)), size(bytes_in(arrays))] if arrays else ["", ""]
        holds = describe(row.value, limit=20 if can_draw else 60)
        yield [before_name + row.name, holds, *numbers, ", ".join(marks(row))]
        yield from _lines(row.below, indent_below)
