"""Resuming from a step that another tool wrote, which lacks some of what a run would have saved."""

import logging
from collections.abc import Sequence
from typing import Any

from relume import _api as relume
from relume._data.warn import warn
from relume._formats.steps import Entry
from relume._plugins import registry
from relume.plugin import Location, spell

_log = logging.getLogger("relume")


def take_over(
    place: Location, entry: Entry, items: Sequence[str], target: object, options: dict[str, Any]
) -> tuple[list[str], dict[str, Any]]:
    """Give the items that the target must have, and the options to restore with."""
    _log.warning(
        "taking over %a (%s) as step %d, by its name", entry.name, entry.format, entry.step
    )
    bookkeeping = [
        item for item in registry.format_named(entry.format).bookkeeping if item in items
    ]
    if counter := _item_equal_to(entry.step, place, bookkeeping):
        warn(
            f"resume gives step {entry.step}, from the name {entry.name!a}. That is also its "
            f"{counter}, so it may count saves and not steps; if so, start the loop from a step "
            "that the state holds, such as the optimizer's count"
        )
    generators = [
        spell([key])
        for key, item in (target.items() if isinstance(target, dict) else ())
        if isinstance(item, relume.RNG) and spell([key]) not in items
    ]
    # Advising `keep=` would not do: it would stay in the program, and spoil every later resume.
    if generators and not options.get("sources"):
        warn(
            f"{entry.name!a} was not written by relume, and holds no {', '.join(generators)}; the "
            "random generators go on from where they are now"
        )
        keep = options.get("keep", ())
        options = options | {"keep": [*([keep] if isinstance(keep, str) else keep), *generators]}
    return [item for item in items if item not in bookkeeping], options


def _item_equal_to(number: int, place: Location, items: list[str]) -> str | None:
    if not items:
        return None
    with relume.open(place) as checkpoint:
        scalars = [
            item for item in items if (leaf := checkpoint.leaves.get(item)) and not leaf.shape
        ]
        return next((item for item in scalars if checkpoint.read(item) == number), None)
