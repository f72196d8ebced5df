"""The gradients that are pending in the middle of an accumulation window.

`grad` has each parameter's own gradient, or None. `unreduced` has what is valid on one rank only,
by the place where it is kept. A None there says so explicitly, lest another rank's value be taken.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from relume import ContractError, Leaf, UnsupportedError
from relume.plugin import Array, Branch, Fields, Scope, Stage
from relume_torch._framework.companions import Companions
from relume_torch._framework.dtypes import dtype_of
from relume_torch._framework.layouts import real_device
from relume_torch._framework.members import Member, flattened_members, is_taken
from relume_torch._framework.sparse import is_saved_sparse, new_sparse
from relume_torch._framework.unreduced import (
    FlatPlaces,
    Places,
    clear_unreduced,
    places_by_parameter,
)
from relume_torch._framework.values import given
from relume_torch._framework.wrappers import named_modules
from relume_torch._items import Gradients
from relume_torch._private import fsdp1
from relume_torch._private.modules import module_parts

_WINDOW = ("microbatches", "weight", "scale")


class _Entry(NamedTuple):
    name: str
    member: Member
    places: Places | None
    is_own: bool
    """False if `grad` of this parameter is covered by an unreduced gradient."""


def describe_gradients(item: Gradients) -> Branch:
    if not isinstance(item.model, nn.Module):
        raise UnsupportedError(f"Gradients takes a module, not a {type(item.model).__name__}")
    assignments: list[Callable[[], None]] = []

    def content(scope: Scope) -> Fields:
        fields = Fields((name, getattr(item, name)) for name in _WINDOW)
        if scope.restoring:
            fields.update(_offer(item.model, scope.saved, assignments.append))
        else:
            fields.update(_list(item.model))
        return fields

    def rebuild(restored: Fields) -> Gradients:
        clear_unreduced(item.model)
        for assign in assignments:
            assign()
        for name in _WINDOW:
            setattr(item, name, restored[name])
        return item

    return Branch(content, rebuild, Stage.GRADIENTS)


def _entries(model: nn.Module) -> Iterator[_Entry]:
    """Give each parameter once, under its first name."""
    flattened = flattened_members(fsdp1.flat_groups(model))
    surveyed, seen = places_by_parameter(model), set()
    for prefix, module in named_modules(model):
        for name, (member, group) in flattened.get(module, {}).items():
            if id(member.identity) not in seen:
                seen.add(id(member.identity))
                is_first = member.identity is group.stretches[0].identity
                places = FlatPlaces(group) if is_first else None
                yield _Entry(prefix + name, member, places, not group.unreduced_gradients())
        for name, parameter in module_parts(module)[0].items():
            if parameter is None or id(parameter) in seen or is_taken(parameter, flattened):
                continue
            seen.add(id(parameter))
            yield _Entry(prefix + name, Member(parameter), surveyed.get(id(parameter)), True)


def _list(model: nn.Module) -> Fields:
    own, unreduced = Fields(), Fields()
    for name, member, places, is_own in _entries(model):
        found = places.describe() if places else None
        if places:
            unreduced[name] = found and Branch(given(found), dict, per_rank="never")
        gradient = member.parameter.grad if is_own and not (found and "grad" in found) else None
        if member.is_here:
            described = member.describe(gradient)
            if isinstance(described, Array):
                described.role = "gradient"
            elif described is not None:
                described = Branch(given(described), dict, role="gradient")
            own[name] = described
    return Fields(grad=own, unreduced=unreduced)


def _offer(model: nn.Module, saved: Any, later: Callable[[Callable[[], None]], None]) -> Fields:
    if not isinstance(saved, dict) or not isinstance(saved.get("grad"), dict):
        raise ContractError("the target is Gradients, and none were saved there")
    own, unreduced, companions = Fields(), Fields(), Companions()
    held: dict[int, bool] = {}

    def offer_own(member: Member, scope: Scope) -> object:
        parameter, found = member.parameter, scope.saved
        if held.setdefault(id(parameter), found is None) != (found is None):
            raise ContractError("FSDP1 flattens it with parameters of which some have no gradient")
        if is_saved_sparse(found):
            if found["size"] != member.shape:
                raise ContractError(f"its shape is {found['size']}, and not {member.shape}")
            return new_sparse(real_device(parameter.device))
        if not isinstance(found, Leaf):
            return None
        shape = found.shape if member.shape is None else member.shape
        return companions.new(member, "grad", found, shape, parameter.grad_dtype or dtype_of(found))

    def defer(assign: Callable[[Any], None], value: object) -> None:
        # The stale ones are cleared first, and an unreduced one may need its parameter's `grad`.
        later(partial(assign, value))

    for name, member, places, _ in _entries(model):
        if member.is_here:
            assign = partial(_set_gradient, member.parameter)
            own[name] = Branch(partial(offer_own, member), partial(defer, assign), Stage.GRADIENTS)
        if name in saved.get("unreduced", ()):
            places = places or Places()
            unreduced[name] = Branch(places.offer, partial(defer, places.put), Stage.GRADIENTS)
    return Fields(grad=own, unreduced=unreduced)


def _set_gradient(parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
    parameter.grad = gradient
