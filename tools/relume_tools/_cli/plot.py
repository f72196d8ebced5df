"""Draws series of numbers as one line of bars each, to fit the terminal."""

import math
from collections.abc import Mapping, Sequence

from rich.cells import cell_len

from relume_tools._cli import terminal

Series = Sequence[float | None]
"""One value for each step. None is a step that has none."""

_BARS, _PLAIN_BARS = "▁▂▃▄▅▆▇█", "_.-=+*%#"
_NOT_FINITE = "!"
_WIDEST_PLOT, _NARROWEST_PLOT, _WIDEST_BAR = 60, 12, 4
_LOG_FROM_RATIO = 100


def print_plot(series: Mapping[str, Series], steps: Sequence[int]) -> None:
    """Print a line for each series, scaled to its own range, and the steps under them."""
    series = {
        terminal.printable(name): values for name, values in series.items() if _finite(values)
    }
    if len(steps) < 2 or not series:
        return
    ranges = {name: _range(values) for name, values in series.items()}
    indent = max(map(cell_len, [*series, "step"])) + 2
    columns = terminal.columns()
    room = columns - indent - max(map(len, ranges.values())) - 2
    # With no room beside the bars, each name and range go on a line above them.
    is_stacked = room < _NARROWEST_PLOT
    width = min(_WIDEST_PLOT, columns if is_stacked else room)
    width = min(width // len(steps), _WIDEST_BAR) * len(steps) or width
    terminal.say()
    for name, values in series.items():
        if is_stacked:
            terminal.say(f"{name}: {ranges[name]}")
            terminal.say(_bars(values, width))
        else:
            padding = " " * (indent - cell_len(name))
            terminal.say(f"{name}{padding}{_bars(values, width)}  {ranges[name]}")
    first, last = str(steps[0]), str(steps[-1])
    axis = f"{first} {last.rjust(width - len(first) - 1)}"
    terminal.say(axis if is_stacked else "step".ljust(indent) + axis, dim=True)


def _finite(values: Series) -> list[float]:
    return [value for value in values if value is not None and math.isfinite(value)]


def _is_logarithmic(values: Series) -> bool:
    """One huge value would flatten all the others."""
    finite = _finite(values)
    return 0 < min(finite) * _LOG_FROM_RATIO < max(finite)


def _range(values: Series) -> str:
    low, high = f"{min(_finite(values)):.3g}", f"{max(_finite(values)):.3g}"
    text = low if low == high else f"{low} to {high}"
    return f"{text}, log" if _is_logarithmic(values) else text


def _bars(values: Series, width: int) -> str:
    """Where several steps share a cell it shows the worst, so that no spike is lost."""
    bars = _BARS if terminal.can_draw() else _PLAIN_BARS
    scale = math.log if _is_logarithmic(values) else float
    low, high = scale(min(_finite(values))), scale(max(_finite(values)))
    cells = []
    for cell in range(width):
        start = cell * len(values) // width
        stop = max(start + 1, (cell + 1) * len(values) // width)
        known = [value for value in values[start:stop] if value is not None]
        if not known:
            cells.append(" ")
        elif len(_finite(known)) < len(known):
            cells.append(_NOT_FINITE)
        else:
            # In halves, since the span of two huge values may not fit a float.
            height = (scale(max(known)) / 2 - low / 2) / (high / 2 - low / 2 or 1)
            cells.append(bars[round(height * (len(bars) - 1))])
    return "".join(cells)
