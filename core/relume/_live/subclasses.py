"""Subclasses of built-in containers, text and numbers."""

from typing import Any

from relume._data.record import Fields
from relume._data.values import COLLECTIONS, CONTAINERS, built_in, entries, refill
from relume._live.attributes import attributes_of, every_attribute, set_attributes
from relume._live.extras import warn_of_lacking, with_extras
from relume._live.members import ITEMS, MEMBERS, spell_members, was_saved_with_members, with_members
from relume._plugins.roles import Branch, Scope

_SCALARS: dict[type, Any] = {
    str: str.__str__,
    bytes: bytes.__bytes__,
    int: int.__int__,
    float: float.__float__,
}
"""Each base, and how to get its own value from a subclass that may override `__str__`."""


def container_attributes(container: Any) -> dict[str, Any]:
    """Give the attributes of a container, apart from those that only mirror its items."""
    return attributes_of(container, _mirrored(container))


def _mirrored(container: Any) -> set[str]:
    if not isinstance(container, dict):
        return set()
    return {
        name
        for name, held in every_attribute(container)
        if name in container and container[name] is held
    }


def has_public_attributes(container: Any) -> bool:
    return any(not name.startswith("_") for name in container_attributes(container))


def attributes_left_out(value: object) -> list[str]:
    """Name the attributes of something that is stored as a bare container or a bare array."""
    # NumPy's own subclasses hold only such things as a file's name.
    if type(value) in CONTAINERS or type(value).__module__.partition(".")[0] == "numpy":
        return []
    return list(container_attributes(value))


def was_saved_with_attributes(saved: object) -> bool:
    return type(saved) is Fields and ITEMS in saved


def describe_container(container: Any) -> Branch:
    """Describe a container as its items and its attributes. See `members` for enums as keys."""
    spelt, members = spell_members(dict(entries(container)))
    items = built_in(container, spelt)
    with_items_alone = False

    def content(scope: Scope) -> object:
        nonlocal with_items_alone
        with_items_alone = scope.restoring and not was_saved_with_attributes(scope.saved)
        if with_items_alone:
            warn_of_lacking(container_attributes(container), scope)
            return items
        fields = Fields({ITEMS: items})
        if was_saved_with_members(scope.saved) if scope.restoring else members:
            fields[MEMBERS] = dict(members)
        return with_extras(fields, container, scope, _mirrored(container))

    def rebuild(restored: Any) -> object:
        parts = {ITEMS: restored} if with_items_alone else dict(restored)
        taken = parts.pop(ITEMS)
        if not isinstance(taken, COLLECTIONS):
            return taken
        children = with_members(dict(entries(taken)), members | parts.pop(MEMBERS, {}))
        return set_attributes(refill(container, children), parts)

    return Branch(content, rebuild)


def scalar_base(value: object) -> type | None:
    """Give the base of an object that is no more than text or a number, as a version may be."""
    base = next((base for base in _SCALARS if isinstance(value, base)), None)
    return None if base is None or attributes_of(value) else base


def describe_scalar(value: Any, base: Any) -> Branch:
    """It is stored as its base, and takes its class from the target."""

    def rebuild(restored: object) -> object:
        is_same_kind = type(restored) is base
        return base.__new__(type(value), restored) if is_same_kind else restored

    return Branch(lambda scope: _SCALARS[base](value), rebuild)
