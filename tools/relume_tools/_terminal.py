"""All that the commands print goes through here, so that text from a file stays text."""

import json
import math
import os
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import typer
from rich.cells import cell_len

from relume import Leaf

_GAP = "  "
_NARROWEST_COLUMN = 24


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def is_terminal() -> bool:
    return sys.stdout.isatty()


def can_draw() -> bool:
    return is_terminal() and sys.stdout.encoding.lower().startswith("utf")


def place(path: object) -> str:
    """Shorten a path that is inside the working folder."""
    return str(path).removeprefix(os.getcwd() + os.sep)


def _wrap(text: str, width: int, indent: str = "") -> list[str]:
    if len(text) <= width:
        return [text]
    return textwrap.wrap(
        text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    ) or [""]


def say(text: str = "", **style: Any) -> None:
    lines = [printable(text)]
    if is_terminal():
        lines = _wrap(lines[0], shutil.get_terminal_size().columns, _GAP)
    typer.secho("\n".join(lines), **style)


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
    if isinstance(value, int) and value.bit_length() > 2048:
        return hex(value)
    return value if value is None or isinstance(value, int | str) else brief(value, 200)


def print_table(
    rows: Sequence[Sequence[str]], align: str, *, header: bool = False, last_needs: int = 12
) -> None:
    """Print columns, each aligned by a `<` or `>`. Nothing is ever cut off.

    On a terminal a name too long for its column gets a line of its own, and the last column wraps.
    """
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    if is_terminal() and rows:
        room = shutil.get_terminal_size().columns - sum(widths[1:-1]) - len(_GAP) * (len(align) - 1)
        widths[0] = min(widths[0], max(room - min(widths[-1], last_needs), _NARROWEST_COLUMN))
        widths[-1] = min(widths[-1], max(room - widths[0], 12))
    lines = []
    for row in rows:
        name, *middle, last = row
        if cell_len(name) > widths[0]:
            lines.append(name)
            name = ""
        first, *rest = _wrap(last, widths[-1])
        for cells in [[name, *middle, first], *([""] * (len(row) - 1) + [more] for more in rest)]:
            lines.append(_GAP.join(map(_pad, cells, widths, align)).rstrip())
    if header:
        lines[0] = typer.style(lines[0], bold=True)
    if lines:
        typer.echo("\n".join(lines))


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
    from rich.progress import DownloadColumn, Progress

    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(action, total=total)
        yield lambda nbytes: bar.advance(task, nbytes)


def _scaled(number: float, units: Sequence[str]) -> str:
    power = 0
    while number >= 999.95 and power < len(units) - 1:
        number, power = number / 1000, power + 1
    return f"{number:.{1 if power else 0}f}{units[power]}"


def size(nbytes: int) -> str:
    return _scaled(nbytes, (" B", " kB", " MB", " GB", " TB", " PB"))


def count(number: int) -> str:
    return _scaled(number, ("", "K", "M", "B", "T"))


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def array_type(leaf: Leaf) -> str:
    return f"{leaf.dtype}{list(leaf.shape)}"


def brief(value: object, limit: int = 40) -> str:
    """Describe a value in a few words, without calling code of a class that a file named."""
    kind = type(value)
    if isinstance(value, Leaf):
        return array_type(value)
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    if kind.__module__.partition(".")[0] not in ("builtins", "numpy", "ml_dtypes", "pathlib"):
        return kind.__name__
    try:
        text = str(value) if isinstance(value, np.generic) else repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return kind.__name__
    return text if len(text) <= limit else f"{text[: limit - 3]}..."
