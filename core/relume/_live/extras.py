"""Adds an object's other attributes to its declared parts.

Each is an optional part: older checkpoints lack it, and one that cannot be stored is left out.
"""

from collections.abc import Collection

from relume._data.errors import listing
from relume._data.record import Fields
from relume._data.values import is_empty
from relume._live.attributes import attributes_of, can_gain, every_attribute
from relume._live.constructors import can_make
from relume._plugins.roles import Scope


def with_extras(
    fields: Fields, value: object, scope: Scope, ignored: Collection[object] = ()
) -> Fields:
    extras = attributes_of(value, {*fields, *ignored})
    if scope.restoring and isinstance(saved := scope.saved, dict | list | tuple):
        optional = saved.optional if type(saved) is Fields else frozenset()
        by_name = saved if isinstance(saved, dict) else {}
        # A key that is optional and absent was left out by the save, which has said so.
        warn_of_lacking([n for n in extras if n not in by_name and n not in optional], scope)
        present = dict(every_attribute(value))
        for name in sorted((optional & by_name.keys()) - fields.keys()):
            if name not in present and can_gain(type(value), name):
                extras[name] = None  # None takes whatever was saved.
            if name in extras and is_empty(extras[name]) and not can_make(by_name[name]):
                del extras[name]  # It is then left over, and the restore warns of that.
    fields.update(extras)
    fields.optional = frozenset(extras)
    return fields


def warn_of_lacking(names: Collection[str], scope: Scope) -> None:
    if names:
        scope.warn(f"the checkpoint lacks the attributes {listing(names)}, which keep their values")
