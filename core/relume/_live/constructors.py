"""Makes a saved object of pure data where the target has none, without running its code."""

import dataclasses
from argparse import Namespace
from collections.abc import Callable
from enum import Enum
from types import SimpleNamespace
from typing import Any

from relume._data.record import Fields
from relume._data.values import SEQUENCES, entries, is_plain
from relume._live.attributes import can_gain, set_attributes


def constructor(saved: Fields) -> Callable[[Any], object] | None:
    """Give a way to make what was saved from its restored fields, or None."""
    if not saved.kind:
        return dict
    kind: Any = saved.imported_class()
    if kind in (Namespace, SimpleNamespace) and all(type(name) is str for name in saved):
        return lambda fields: kind(**fields)
    if kind is None or hasattr(kind, "__del__") or hasattr(kind, "state_dict"):
        return None
    declared = [name for name in saved if name not in saved.optional]
    if not all(can_gain(kind, name) for name in saved.optional & saved.keys()):
        return None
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


def can_make(saved: Any) -> bool:
    """Say whether a saved tree can be restored where the target has nothing."""
    if type(saved) is Fields and constructor(saved) is None:
        return False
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
