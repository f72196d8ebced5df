"""Finds the loops that are running over an object, whose state only their frames hold."""

import gc
from inspect import getgeneratorlocals
from types import GeneratorType
from typing import Any

from relume import UnsupportedError


def passes_over(owner: object) -> list[Any]:
    """Give the suspended generators among an object's methods."""
    holders = gc.get_referrers(owner)
    running = [each for each in holders if isinstance(each, GeneratorType) and each.gi_suspended]
    return [each for each in running if getgeneratorlocals(each).get("self") is owner]


def only_iterator(found: list[Any], remedy: str) -> Any:
    """Give the iterator that all passes over a wrapper share, or None if there is no pass."""
    if len(set(map(id, found))) > 1:
        raise UnsupportedError(
            "several passes over it are under way, so it has no one position; drop the other "
            f"iterators, or {remedy}"
        )
    return found[0] if found else None
