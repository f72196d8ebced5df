"""Objects that belong to no framework: which kind each is, and those of pure data."""

import dataclasses
from argparse import Namespace
from enum import Enum
from operator import is_
from types import SimpleNamespace
from typing import Any

from relume._contracts.reconstruction import Build
from relume._data.errors import ContractError, listing
from relume._data.items import RNG, PerRank
from relume._data.packed import is_records
from relume._data.record import Fields
from relume._data.values import COLLECTIONS, MAX_DEPTH, entries, is_atom, shallow_copy
from relume._live.attributes import apparatus_of, every_attribute, is_frozen, set_attributes
from relume._live.constructors import has_member
from relume._live.extras import with_extras
from relume._live.members import has_member_keys
from relume._live.random import describe_generator, describe_global
from relume._live.stateful import describe_by_get_state, describe_by_state_dict
from relume._live.subclasses import (
    describe_container,
    describe_scalar,
    has_public_attributes,
    scalar_base,
)
from relume._plugins.roles import Branch, Scope

_UNSET = object()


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
    if branch := describe_by_state_dict(value):
        return branch
    if isinstance(value, Enum):
        return _member(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _named_tuple(value)
    if is_data_object(value):
        apparatus = apparatus_of(value)
        return Branch(
            lambda scope: _data_content(value, scope),
            lambda got: _assign(value, got),
            functions=apparatus.copy if apparatus else None,
        )
    return describe_generator(value)


def describe_by_target(value: Any) -> Branch | None:
    """Describe, as a last resort, an object whose class only a target can give back."""
    if isinstance(value, COLLECTIONS):
        is_object = has_public_attributes(value) or has_member_keys(value)
        return describe_container(value) if is_object else None
    if is_atom(value) or isinstance(value, type):
        return None
    if base := scalar_base(value):
        return describe_scalar(value, base)
    return describe_by_get_state(value)


def _fields(value: Any) -> Fields:
    if not dataclasses.is_dataclass(value):
        return Fields(vars(value))
    names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    return Fields({name: getattr(value, name) for name in names})


def _data_content(value: Any, scope: Scope) -> Fields:
    fields = _fields(value)
    if dataclasses.is_dataclass(value) and isinstance(scope.saved, dict):
        # A field with `init=False` may be set only later. None takes whatever was saved.
        for field in dataclasses.fields(value):
            if field.name in scope.saved:
                fields.setdefault(field.name, None)
    with_extras(fields, value, scope)
    items = entries(value) if isinstance(value, COLLECTIONS) and not scope.restoring else ()
    if others := [key for key, _ in items if key not in fields]:
        scope.warn(f"its items {listing(others, 5)} are left out; hold them in a field")
    return fields


def _member(value: Enum) -> Branch:
    def content(scope: Scope) -> Fields:
        saved = scope.saved.get("value") if isinstance(scope.saved, dict) else None
        if saved is not None and not has_member(type(value), saved):
            raise ContractError(f"{type(value).__name__} has no member {saved!r} now")
        return Fields(value=value.value)

    return Branch(content, lambda fields: type(value)(fields["value"]))


def _named_tuple(value: Any) -> Branch:
    def content(scope: Scope) -> object:
        # Other tools often store one by position.
        by_position = isinstance(scope.saved, list | tuple)
        items = enumerate(value) if by_position else zip(value._fields, value, strict=True)
        return with_extras(Fields(items), value, scope)

    def rebuild(fields: Fields) -> object:
        parts = list(fields.items())
        items = [item for _, item in parts[: len(value)]]
        result = value
        if not all(map(is_, value, items)):
            result = set_attributes(tuple.__new__(type(value), items), dict(every_attribute(value)))
        return set_attributes(result, dict(parts[len(value) :]))

    return Branch(content, rebuild)


def _assign(value: Any, fields: dict[str, object]) -> object:
    """Set the fields that have changed: in place, or on a copy of a frozen dataclass."""
    # `getattr` would compute a cached property.
    present = _fields(value) | dict(every_attribute(value))
    changed = {name: new for name, new in fields.items() if new is not present.get(name, _UNSET)}
    if changed and is_frozen(value):
        # With slots, a dataclass copies only its fields.
        value = set_attributes(shallow_copy(value), dict(every_attribute(value)))
    return set_attributes(value, changed)


def is_data_object(value: object) -> bool:
    """Say whether an object is no more than its fields."""
    if isinstance(value, PerRank | Branch | Build | type) or hasattr(type(value), "state_dict"):
        return False
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_fields")
    is_bag = isinstance(value, Enum | Namespace | SimpleNamespace)
    return is_named_tuple or is_bag or dataclasses.is_dataclass(value)


def is_data(value: Any, depth: int = 0) -> bool:
    """Say whether a tree holds only plain values, in containers and objects of pure data."""
    if is_atom(value):
        return not is_records(value)
    if isinstance(value, Enum) or scalar_base(value):
        return True
    if is_data_object(value) and not isinstance(value, tuple):
        value = _fields(value)
    if depth > MAX_DEPTH or not isinstance(value, (*COLLECTIONS, set, frozenset)):
        return False
    parts = value.values() if isinstance(value, dict) else value
    return all(is_data(part, depth + 1) for part in parts)
