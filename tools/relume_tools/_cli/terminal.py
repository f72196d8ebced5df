"""All that the commands print goes through here, so that text from a file stays text."""

import json
import math
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import typer
from rich.cells import cell_len

from relume_tools._state.wording import brief

_GAP = "  "
_NARROWEST_FIRST_COLUMN = 24
_NARROWEST_LAST_COLUMN = 12
_WIDEST_JSON_INTEGER_BITS = 2048


def printable(text: str) -> str:
    """Write control characters as escapes, so that they take no effect."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def is_terminal() -> bool:
    return sys.stdout.isatty()


def columns() -> int:
    """Give the width of the terminal. A pipe has room for anything."""
    return shutil.get_terminal_size().columns if is_terminal() else sys.maxsize


def can_draw() -> bool:
    """Say whether box-drawing characters will show."""
    return is_terminal() and sys.stdout.encoding.lower().startswith("utf")


def _wrap(text: str, width: int, indent: str = "") -> list[str]:
    if len(text) <= width:
        return [text]
    return textwrap.wrap(
        text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    ) or [""]


def say(text: str = "", **style: Any) -> None:
    typer.secho("\n".join(_wrap(printable(text), columns(), _GAP)), **style)


def print_command(line: str) -> None:
    """Print a command line unwrapped, so that it can be pasted."""
    typer.secho(_GAP + printable(line), bold=True)


def complain(kind: str, message: object) -> None:
    """Print an error or a warning as one line, naming options as the command line spells them."""
    text = " ".join(line.strip() for line in str(message).split("\n"))
    for option in ("trust", "overwrite"):
        text = text.replace(f"{option}=True", f"--{option}")
    heading = typer.style(f"{kind}:", fg="red" if kind == "error" else "yellow", bold=True)
    typer.echo(f"{heading} {printable(text)}", err=True)


def print_json(report: object) -> None:
    typer.echo(json.dumps(_jsonable(report), indent=2, allow_nan=False))


def _jsonable(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, dict):
        return {str(key): _jsonable(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(child) for child in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, int) and value.bit_length() > _WIDEST_JSON_INTEGER_BITS:
        return hex(value)
    return value if value is None or isinstance(value, int | str) else brief(value, 200)


def print_table(
    rows: Sequence[Sequence[str]],
    align: str,
    *,
    header: bool = False,
    last_needs: int = _NARROWEST_LAST_COLUMN,
) -> None:
    """Print columns, each aligned by a `<` or `>`. Nothing is ever cut off.

    On a terminal a name too long for its column gets a line of its own, and the last column wraps.
    The first column shrinks to leave the last one `last_needs` cells.
    """
    if not rows:
        return
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    if is_terminal():
        widths = _fitted_widths(widths, last_needs)
    lines = [line for row in rows for line in _row_lines(row, widths, align)]
    if header:
        lines[0] = typer.style(lines[0], bold=True)
    typer.echo("\n".join(lines))


def _fitted_widths(widths: list[int], last_needs: int) -> list[int]:
    """Narrow the first and the last column, so that the table fits the terminal."""
    first, *middle, last = widths
    room = columns() - sum(middle) - len(_GAP) * (len(widths) - 1)
    first = min(first, max(room - min(last, last_needs), _NARROWEST_FIRST_COLUMN))
    last = min(last, max(room - first, _NARROWEST_LAST_COLUMN))
    return [first, *middle, last]


def _row_lines(row: Sequence[str], widths: list[int], align: str) -> Iterator[str]:
    name, *middle, last = row
    if cell_len(name) > widths[0]:
        yield name
        name = ""
    leading = [name, *middle]
    for text in _wrap(last, widths[-1]):
        yield _GAP.join(map(_pad, [*leading, text], widths, align)).rstrip()
        leading = [""] * len(leading)


def _pad(cell: str, width: int, align: str) -> str:
    padding = " " * (width - cell_len(cell))
    return cell + padding if align == "<" else padding + cell


@contextmanager
def progress(action: str, total: int) -> Iterator[Callable[[int], None]]:
    """Give a function that counts bytes done, which moves a bar if there is a terminal."""
    if not (is_terminal() and sys.stderr.isatty()):
        yield lambda nbytes: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import DownloadColumn, Progress

    parts = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(*parts, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(escape(printable(action)), total=total)
        yield lambda nbytes: bar.advance(task, nbytes)
