"""Objects that belong to no framework: data classes, and anything with a `state_dict`."""

import dataclasses
from argparse import Namespace
from collections import deque
from collections.abc import Callable
from copy import copy
from enum import Enum
from operator import is_
from types import SimpleNamespace
from typing import Any

from relume._contracts.reconstruction import Build, Stage
from relume._data.errors import ContractError
from relume._data.items import RNG, PerRank
from relume._data.record import Fields
from relume._data.values import MAX_DEPTH, is_atom, is_plain
from relume._live.random import describe_generator, describe_global
from relume._plugins.roles import Branch


def describe_object(value: Any) -> Branch | None:
    """Describe an object that no framework has claimed, or give None."""
    if isinstance(value, type):
        return None
    if isinstance(value, RNG):
        return describe_global(value)
    if isinstance(value, PerRank):
        return Branch(
            lambda scope: value.value, lambda got: _assign(value, {"value": got}), per_rank="ask"
        )
    # A dict that looks attributes up among its items may answer to any name.
    owner = type(value) if isinstance(value, dict) else value
    if all(callable(getattr(owner, name, None)) for name in ("state_dict", "load_state_dict")):
        return _stateful(value)
    if isinstance(value, Enum):
        return _member(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _named_tuple(value)
    if is_data_object(value):
        return Branch(lambda scope: _fields(value), lambda got: _assign(value, got))
    return describe_generator(value)


def _fields(value: Any) -> Fields:
    if not dataclasses.is_dataclass(value):
        return Fields(vars(value))
    names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    return Fields({name: getattr(value, name) for name in names})


def _stateful(value: Any) -> Branch:
    def rebuild(state: object) -> object:
        value.load_state_dict(state)
        return value

    return Branch(lambda scope: value.state_dict(), rebuild, Stage.STATE, replaced=True)


def _member(value: Enum) -> Branch:
    def content(scope: Any) -> Fields:
        saved = scope.saved.get("value") if isinstance(scope.saved, dict) else None
        try:
            if saved is not None and is_plain(saved):
                type(value)(saved)
        except ValueError:
            raise ContractError(f"{type(value).__name__} has no member {saved!r} now") from None
        return Fields(value=value.value)

    return Branch(content, lambda fields: type(value)(fields["value"]))


def _named_tuple(value: Any) -> Branch:
    def content(scope: Any) -> object:
        # Other tools often store one by position.
        by_position = isinstance(scope.saved, list | tuple)
        return Fields(enumerate(value) if by_position else zip(value._fields, value, strict=True))

    def rebuild(fields: Fields) -> object:
        same = all(map(is_, value, fields.values()))
        return value if same else tuple.__new__(type(value), fields.values())

    return Branch(content, rebuild)


def _assign(value: Any, fields: dict[str, object]) -> object:
    """Set the fields that have changed: in place, or on a copy of a frozen dataclass."""
    changed = {name: new for name, new in fields.items() if new is not getattr(value, name)}
    if changed and dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen:  # type: ignore[union-attr]
        value = copy(value)
    return _set_fields(value, changed)


def _set_fields(value: object, fields: dict[str, object]) -> object:
    for name, field in fields.items():
        if isinstance(value, dict):
            # A dataclass that is a dict too keeps its items in step through its own __setattr__.
            setattr(value, name, field)
        else:
            object.__setattr__(value, name, field)
    return value


def constructor(kind: Any, names: Any = ("value",)) -> Callable[[Any], object] | None:
    """Give a way to make a class of pure data from these fields without running its code."""
    if kind in (Namespace, SimpleNamespace) and all(type(name) is str for name in names):
        return lambda fields: kind(**fields)
    if not isinstance(kind, type) or hasattr(kind, "__del__") or hasattr(kind, "state_dict"):
        return None
    if issubclass(kind, Enum) and [*names] == ["value"]:
        return lambda fields: kind(fields["value"])
    if issubclass(kind, tuple) and getattr(kind, "_fields", None) == tuple(names):
        return lambda fields: tuple.__new__(kind, fields.values())
    if dataclasses.is_dataclass(kind) and {f.name for f in dataclasses.fields(kind)} == {*names}:
        return lambda fields: _set_fields(object.__new__(kind), fields)
    return None


def is_data_object(value: object) -> bool:
    """Say whether an object is no more than its fields."""
    if isinstance(value, PerRank | Branch | Build | type) or hasattr(type(value), "state_dict"):
        return False
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_fields")
    is_bag = isinstance(value, Enum | Namespace | SimpleNamespace)
    return is_named_tuple or is_bag or dataclasses.is_dataclass(value)


def is_data(value: Any, depth: int = 0) -> bool:
    """Say whether a tree holds only plain values, in containers and objects of pure data."""
    if isinstance(value, Enum) or is_atom(value):
        return True
    if is_data_object(value) and not isinstance(value, tuple):
        value = _fields(value)
    if depth > MAX_DEPTH or not isinstance(value, dict | list | tuple | deque | set | frozenset):
        return False
    parts = value.values() if isinstance(value, dict) else value
    return all(is_data(part, depth + 1) for part in parts)
