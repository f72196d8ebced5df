"""Makes a saved object where the target has none, without running any code of its class."""

import dataclasses
from argparse import Namespace
from collections.abc import Callable
from enum import Enum
from types import SimpleNamespace
from typing import Any

from relume._data.record import Fields
from relume._data.values import SEQUENCES, entries, is_plain, remake
from relume._live.attributes import can_gain, set_attributes
from relume._live.members import ITEMS, MEMBERS, with_members
from relume._plugins import registry
from relume._plugins.roles import Branch


def constructor(saved: Fields) -> Callable[[Any], object] | None:
    """Give a way to make what was saved from its restored fields, or None."""
    if not saved.kind:
        return dict
    if saved.keys() == {ITEMS, MEMBERS}:
        return lambda fields: remake(fields[ITEMS], with_members(fields[ITEMS], fields[MEMBERS]))
    kind: Any = saved.imported_class()
    if kind in (Namespace, SimpleNamespace) and all(type(name) is str for name in saved):
        return lambda fields: kind(**fields)
    if kind is None or hasattr(kind, "__del__") or hasattr(kind, "state_dict"):
        return None
    declared = [name for name in saved if name not in saved.optional]
    if issubclass(kind, Enum) and declared == ["value"] and has_member(kind, saved["value"]):
        return lambda fields: kind(fields["value"])
    if issubclass(kind, tuple) and getattr(kind, "_fields", None) == tuple(declared):
        return lambda fields: set_attributes(
            tuple.__new__(kind, [fields[name] for name in declared]),
            {name: held for name, held in fields.items() if name in saved.optional},
        )
    if dataclasses.is_dataclass(kind) and {f.name for f in dataclasses.fields(kind)} == {*declared}:
        return lambda fields: set_attributes(object.__new__(kind), fields)  # type: ignore[arg-type]
    return None


def object_from_framework(saved: Fields) -> Branch | None:
    """Ask the frameworks that claim a saved object's class to make one for it to load into."""
    kind = saved.imported_class()
    for framework in registry.claimants(kind) if kind else ():
        create = getattr(framework, "create_object", None)
        if create and isinstance(branch := create(saved), Branch):
            return branch
    return None


def beyond_making(saved: Fields) -> list[str]:
    """Name the optional parts that an object from `constructor` has to go without."""
    kind = saved.imported_class()
    return [
        name
        for name, part in saved.items()
        if name in saved.optional and not (can_make(part) and (not kind or can_gain(kind, name)))
    ]


def can_make(saved: Any) -> bool:
    """Say whether a saved tree can be restored where the target has nothing."""
    if type(saved) is Fields:
        if constructor(saved) is None:
            return object_from_framework(saved) is not None
        return all(can_make(part) for key, part in saved.items() if key not in saved.optional)
    if isinstance(saved, dict) or type(saved) in SEQUENCES:
        return all(can_make(part) for _, part in entries(saved))
    return True


def has_member(kind: type[Enum], saved: object) -> bool:
    try:
        if is_plain(saved):
            kind(saved)
    except ValueError:
        return False
    return True
