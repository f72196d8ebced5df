"""Compares the attributes that a backend notes but does not restore, such as static fields."""

from collections.abc import Iterator
from typing import Any

from relume._data.errors import about, listing
from relume._data.record import Fields
from relume._live.node import Node


def changed_settings(node: Node, saved: object, present: object) -> Iterator[str]:
    if not (before := _settings(saved)):
        return
    changes = [
        f"{name} was {_printable(before[name])}, and is {now}"
        for name, now in _settings(present).items()
        if before.get(name, now) != now
    ]
    if changes:
        yield about(
            node.path,
            f"these are not restored, and differ: {listing(changes)}; build it as it was saved, "
            "or hold what changes in an array or an item of its own",
        )


def _settings(fields: object) -> dict[str, Any]:
    settings = (fields.notes or {}).get("settings") if type(fields) is Fields else None
    return settings if isinstance(settings, dict) else {}


def _printable(text: object) -> str:
    return text if isinstance(text, str) and text.isprintable() else ascii(text)
