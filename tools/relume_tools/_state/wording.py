"""Short descriptions of numbers, paths and values, for messages and tables."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from relume import Leaf
from relume_tools._state.trees import children, flatten, leaves

_MOST_LISTED = 20


def short_path(path: object) -> str:
    """Shorten a path that is inside the working folder."""
    return str(path).removeprefix(os.getcwd() + os.sep)


def listed(names: Sequence[str]) -> str:
    text = ", ".join(names[:_MOST_LISTED])
    if len(names) > _MOST_LISTED:
        text += f" and {len(names) - _MOST_LISTED} more"
    return text


def _scaled(number: float, units: Sequence[str]) -> str:
    power = 0
    # From 999.95 on, a number would be rounded to "1000.0".
    while number >= 999.95 and power < len(units) - 1:
        number, power = number / 1000, power + 1
    decimals = 1 if power else 0
    return f"{number:.{decimals}f}{units[power]}"


def size(nbytes: int) -> str:
    return _scaled(nbytes, (" B", " kB", " MB", " GB", " TB", " PB"))


def count(number: int) -> str:
    return _scaled(number, ("", "K", "M", "B", "T"))


def plural(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def steps_text(numbers: Sequence[int]) -> str:
    return f"step{'' if len(numbers) == 1 else 's'} {listed([*map(str, numbers)])}"


def metrics_text(metrics: Mapping[str, object]) -> str:
    return " ".join(
        f"{name}={f'{value:.5g}' if isinstance(value, float) else brief(value)}"
        for name, value in metrics.items()
    )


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


def describe(value: Any, limit: int = 40) -> str:
    """Describe a value as `brief` does, and a container by how much it holds."""
    if isinstance(value, Leaf):
        return array_type(value)
    if found := leaves(value):
        return plural(len(found), "array")
    if children(value) and (isinstance(value, dict) or len(brief(value, limit + 1)) > limit):
        return plural(sum(1 for _ in flatten(value)), "value")
    return "{}" if isinstance(value, dict) else brief(value, limit)
