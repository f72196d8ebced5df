"""The variables of an optimizer and of those that it wraps, each known by where it stands."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from relume.plugin import Keys
from relume_tf import _private
from relume_tf._framework.slots import Members
from relume_tf._framework.variables import variable_content


class Place(NamedTuple):
    """Where a variable stands in an optimizer. It is the same in any other that is built alike."""

    holder: Keys
    """The path of the wrapped optimizer that has it, or ()."""
    name: str
    parameter: Hashable | None = None
    """For a slot, the optimizer's key of its parameter."""


class Form(NamedTuple):
    """A variable, without its values."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    number: int | None
    """Its place in the outermost optimizer's `variables`, which may lack it."""


def variables_by_place(optimizer: Any, holder: Keys = ()) -> dict[Place, Any]:
    members = Members(optimizer)
    variables = {Place(holder, name): variable for name, variable in members.variables.items()}
    for name, slot in members.slots.items():
        for parameter, position in (_private.positions(optimizer) or {}).items():
            if slot[position] is not None:
                variables[Place(holder, name, parameter)] = slot[position]
    for keys, inner in zip(members.inner_paths, members.inner, strict=True):
        variables |= variables_by_place(inner, (*holder, *keys))
    return variables


def forms_of(optimizer: Any) -> dict[Place, Form]:
    indices = {id(variable): index for index, variable in enumerate(optimizer.variables)}
    forms = {}
    for place, variable in variables_by_place(optimizer).items():
        array = variable_content(variable, "slot", None)
        forms[place] = Form(variable.name, array.shape, array.dtype, indices.get(id(variable)))
    return forms


def in_order(forms: dict[Place, Form]) -> list[Place]:
    """Give the places of those that are in `optimizer.variables`, in that order."""
    listed = {form.number: place for place, form in forms.items() if form.number is not None}
    return [listed[number] for number in sorted(listed)]
