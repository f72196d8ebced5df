"""How a checkpoint spells the parts of an optimizer that are neither arrays nor plain values.

Such a part is a dict whose key `stored_as` names its form. Reading the forms needs no torch.
"""

from collections import deque
from enum import StrEnum
from typing import Any

from relume.plugin import Fields

FORM = "stored_as"
SCHEDULER_REST = "beside_state_dict"
"""The key of what a scheduler's `state_dict` leaves out."""
SCHEDULER_WHOLE = "whole_state_dict"
"""The key of a scheduler's `state_dict` that is no dict, such as a container's list."""


class Form(StrEnum):
    """Each form, with the other keys that it has."""

    NOT_STATE = "not state"
    """Code, a reference or a part of the process. The target keeps what it has there."""
    PARAMETER = "parameter"
    """One of the optimizer's own parameters: `id`."""
    BY_PARAMETER = "dict by parameter"
    """`values` is arranged by parameter ID, and `others` has the entries with other keys."""
    BY_IDENTITY = "dict by id(parameter)"
    """As `BY_PARAMETER`."""
    IN_ORDER = "list by parameter"
    """One item for each parameter of the optimizer, or of a group: `values`, by ID."""
    ARRAY = "array"
    """An array that is no tensor, such as NumPy's: `value`."""
    HELPER = "attributes"
    """An object of the optimizer's own package: `class` and `values`."""
    LOADABLE = "state"
    """An object that loads its own state, such as a generator: `class` and `value`."""
    OPTIMIZER = "optimizer"
    """In a `layout`, an optimizer's `state_dict`: its `place` in `attributes`. () is the root."""

    def of(self, parts: dict[str, object] | None = None) -> Fields:
        return Fields({FORM: self.value, **(parts or {})})


_BY_NAME = {form.value: form for form in Form}


def form_of(saved: object) -> Form | None:
    name = saved.get(FORM) if isinstance(saved, dict) else None
    return _BY_NAME.get(name) if isinstance(name, str) else None


def parts_of(tree: Any) -> list[Any]:
    """Give a tree's containers and all that is in them, the root first."""
    found = [tree]
    for part in found:
        if isinstance(part, dict):
            found += part.values()
        elif isinstance(part, list | tuple | deque):
            found += part
    return found


def has_forms(saved: object) -> bool:
    return any(map(form_of, parts_of(saved)))
