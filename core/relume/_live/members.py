"""Dicts whose keys are members of an enum.

A saved key is a plain value, so each member is spelt as text, and is stored as a value beside the
items: `{"__items__": {"Phase.WARM": x}, "__keys__": {"Phase.WARM": Phase.WARM}}`.
"""

from enum import Enum
from typing import Any

from relume._data.errors import UnsupportedError
from relume._data.record import Fields

ITEMS = "__items__"
"""The key of a container's items, where it is stored with its members or its attributes."""
MEMBERS = "__keys__"


def has_member_keys(container: object) -> bool:
    kinds = {*map(type, container)} if isinstance(container, dict) else ()
    return any(issubclass(kind, Enum) for kind in kinds)


def was_saved_with_members(saved: object) -> bool:
    return type(saved) is Fields and MEMBERS in saved


def spell_members(items: dict[Any, Any]) -> tuple[dict[Any, Any], dict[str, Enum]]:
    """Give the items with text for each member among their keys, and what each text stands for."""
    spelt, members = {}, {}
    for key, part in items.items():
        stored = key
        if isinstance(key, Enum):
            stored = f"{type(key).__name__}.{key.name or key.value}"
            members[stored] = key
        if stored in spelt:
            raise UnsupportedError(
                f"two of its keys would both be stored as {stored!r}; rename one"
            )
        spelt[stored] = part
    return spelt, members


def with_members(items: dict[Any, Any], members: dict[str, Enum]) -> dict[Any, Any]:
    return {members.get(key, key): part for key, part in items.items()}
