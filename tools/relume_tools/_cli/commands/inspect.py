"""`relume inspect`: shows what a checkpoint holds."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

import relume
from relume import Checkpoint
from relume.plugin import Location
from relume_tools._cli import terminal
from relume_tools._cli.options import (
    CHECKPOINT_HELP,
    Json,
    Trust,
    path_argument,
)
from relume_tools._state.runs import steps_in, with_status
from relume_tools._state.trees import children
from relume_tools._state.wording import (
    count,
    describe,
    listed,
    plural,
    short_path,
    size,
    steps_text,
)

if TYPE_CHECKING:
    from relume_tools._work.inspect import Row, Totals

Steps = dict[str, list[int]]
"""The numbers of a run's `steps`, and of those that are `abandoned`."""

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
    with relume.open(path, trust=trust) as checkpoint:
        run = _steps_of(path) if checkpoint.path != str(Location(path)) else None
        if as_json:
            _print_json(checkpoint, run, depth)
        else:
            _print_text(checkpoint, run, depth)


def _steps_of(path: str) -> Steps:
    abandoned = with_status(steps_in(path, last=1), "abandoned")
    return {"steps": relume.Run(path).steps(), "abandoned": abandoned}


def _print_json(checkpoint: Checkpoint, run: Steps | None, depth: int | None) -> None:
    from relume_tools._work.inspect import as_entry, outline, top_rows, totals_of

    rows = top_rows(outline(checkpoint.record.tree, depth))
    terminal.print_json(
        {
            "path": checkpoint.path,
            "format": checkpoint.format,
            "metadata": checkpoint.metadata,
            "files": list(checkpoint.files),
            **({"run": run} if run else {}),
            **asdict(totals_of(checkpoint.record)),
            "items": [as_entry(row) for row in rows],
        }
    )


def _print_text(checkpoint: Checkpoint, run: Steps | None, depth: int | None) -> None:
    from relume_tools._work.inspect import fitted_outline, outline, tied_leaves, top_rows, totals_of

    tree = checkpoint.record.tree
    if depth is None and terminal.is_terminal():
        root, is_all_asked_for = fitted_outline(tree, max_rows=_ROWS_ON_A_TERMINAL)
    else:
        root, is_all_asked_for = outline(tree, depth), True
    rows = top_rows(root)
    _print_heading(checkpoint, run, totals_of(checkpoint.record))
    heading = ["item", "holds", "count", "size", ""]
    terminal.print_table([heading, *_lines(rows)], "<<>><", header=True, last_needs=15)
    notes = [f"{leaf.path} is tied to {leaf.tied_to}." for leaf in tied_leaves(rows)]
    if not is_all_asked_for:
        notes.append("For more, pass --depth N, or pipe the output.")
    if notes:
        terminal.say(dim=True)
    for note in notes:
        terminal.say(note, dim=True)


def _print_heading(checkpoint: Checkpoint, run: Steps | None, totals: "Totals") -> None:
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
    if checkpoint.files:
        terminal.say(f"files: {listed(list(checkpoint.files))}")
    if run:
        line = f"run: the newest of {plural(len(run['steps']), 'step')}"
        if run["abandoned"]:
            line += f"; abandoned: {steps_text(run['abandoned'])}"
        terminal.say(line)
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
