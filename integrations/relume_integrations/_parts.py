"""Finds what a dataset or a loader holds, such as the generators of its transforms."""

import random
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

_ELSEWHERE = {"_iterator", "trainer", "_trainer", "model"}
"""The attributes that lead away from the data."""
_DEPTH = 6
_LONGEST = 32
"""A longer list holds examples, and not transforms or datasets."""


def parts_of(value: object, name: str) -> dict[str, Any]:
    """Give a value and its parts, each by the first expression that leads to it."""
    return dict(_walk(value, name, _DEPTH, set()))


def generators_among(parts: dict[str, Any]) -> dict[str, Any]:
    kinds: tuple[type, ...] = (np.random.Generator, np.random.RandomState, random.Random)
    if torch := sys.modules.get("torch"):
        kinds += (torch.Generator,)
    return {
        name: part
        for name, part in parts.items()
        if isinstance(part, kinds) and not isinstance(part, random.SystemRandom)
    }


def _walk(value: Any, name: str, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(value) in seen or isinstance(value, ModuleType | type):
        return
    seen.add(id(value))
    yield name, value
    if not depth:
        return
    if isinstance(value, list | tuple):
        items = enumerate(value) if len(value) <= _LONGEST else ()
        parts = {f"{name}[{index}]": part for index, part in items}
    else:
        held = getattr(value, "__dict__", {})
        keys = [key for key in held if key not in _ELSEWHERE and not str(key).startswith("__")]
        parts = {f"{name}.{key}": held[key] for key in keys}
    for path, part in parts.items():
        yield from _walk(part, path, depth - 1, seen)
