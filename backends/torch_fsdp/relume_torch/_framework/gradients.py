"""The gradients that are pending in the middle of an accumulation window.

`grad` has each parameter's own gradient, or None. `unreduced` has what is valid on one rank only,
by the place where it is kept. A rank that has none saves None there, so that a restore does not
give it another rank's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from relume import ContractError, Leaf, UnsupportedError
from relume.plugin import Array, Branch, Fields, Scope, Stage
from relume_torch._framework.companions import Companions
from relume_torch._framework.destinations import device_of
from relume_torch._framework.dtypes import dtype_of
from relume_torch._framework.members import Member, index_flat_members, ordinary_parameters
from relume_torch._framework.sparse import is_saved_sparse, new_sparse
from relume_torch._framework.subclasses import is_saved_subclass, new_subclass
from relume_torch._framework.unreduced import (
    FlatPlaces,
    Places,
    clear_unreduced,
    places_by_parameter,
)
from relume_torch._framework.values import constant
from relume_torch._framework.wrappers import named_modules
from relume_torch._items import Gradients
from relume_torch._private.fsdp1 import flat_groups
from relume_torch._private.tensors import gradient_dtype

_WINDOW = ("microbatches", "weight", "scale")


class _Entry(NamedTuple):
    """One parameter of the model, and where its gradient may be."""

    name: str
    member: Member
    places: Places | None
    has_own_gradient: bool
    """False if its `grad` is only a view of an unreduced gradient."""


@dataclass(frozen=True, slots=True)
class _OneGradient(Branch):
    """The target for one parameter's gradient, which says whose it is if `keep` names it."""

    parameter: torch.Tensor | None = None


def with_kept_gradients(scope: Scope) -> set[int]:
    """Give the IDs of the parameters whose gradients a restore must leave as they are."""
    identities: set[int] = set()
    for kept in scope.kept():
        if isinstance(kept, Gradients):
            identities.update(id(entry.member.parameter) for entry in _entries(kept.model))
        elif isinstance(kept, _OneGradient):
            identities.add(id(kept.parameter))
    return identities


def describe_gradients(item: Gradients) -> Branch:
    if not isinstance(item.model, nn.Module):
        raise UnsupportedError(f"Gradients takes a module, not a {type(item.model).__name__}")
    target = _GradientTarget(item.model)

    def content(scope: Scope) -> Fields:
        fields = Fields((name, getattr(item, name)) for name in _WINDOW)
        fields.update(target.offer(scope) if scope.restoring else _list(item.model))
        return fields

    def rebuild(restored: Fields) -> Gradients:
        target.apply()
        for name in _WINDOW:
            setattr(item, name, restored[name])
        return item

    return Branch(content, rebuild, Stage.GRADIENTS)


def _entries(model: nn.Module) -> Iterator[_Entry]:
    """Give each parameter once, under its first name."""
    flattened = index_flat_members(model)
    known_places = places_by_parameter(model)
    seen: set[int] = set()
    for prefix, module in named_modules(model):
        for name, (member, group) in flattened.get(module, {}).items():
            if id(member.identity) not in seen:
                seen.add(id(member.identity))
                # A flat parameter's unreduced gradient is saved under its first member's name.
                is_first = member.identity is group.stretches[0].identity
                places = FlatPlaces(group) if is_first else None
                has_own = not group.unreduced_gradients()
                yield _Entry(prefix + name, member, places, has_own_gradient=has_own)
        for name, parameter in ordinary_parameters(module, flattened):
            if id(parameter) not in seen:
                seen.add(id(parameter))
                found = known_places.get(id(parameter))
                yield _Entry(prefix + name, Member(parameter), found, has_own_gradient=True)


def _list(model: nn.Module) -> Fields:
    own, unreduced = Fields(), Fields()
    for name, member, places, has_own_gradient in _entries(model):
        waiting = places.describe() if places else Fields()
        if waiting:
            unreduced[name] = Branch(constant(waiting), dict, per_rank="never")
        elif places:
            unreduced[name] = None
        if member.is_here:
            is_reduced = has_own_gradient and "grad" not in waiting
            own[name] = _describe(member, member.parameter.grad) if is_reduced else None
    return Fields(grad=own, unreduced=unreduced)


def _describe(member: Member, gradient: torch.Tensor | None) -> Array | Branch | None:
    if gradient is None:
        return None
    described = member.describe(gradient)
    if isinstance(described, Array):
        described.role = "gradient"
        return described
    return Branch(constant(described), dict, role="gradient")


class _GradientTarget:
    """Owns one model's restored gradients, from when each is read until `apply` assigns them all.

    They wait because the stale ones must be cleared first.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._companions = Companions()
        self._was_missing: dict[int, bool] = {}
        """Whether no gradient was saved, by the parameter's id. All its members must agree."""
        self._assignments: list[Callable[[], None]] = []

    def offer(self, scope: Scope) -> Fields:
        self._scope, saved = scope, scope.saved
        if not isinstance(saved, dict) or not isinstance(saved.get("grad"), dict):
            raise ContractError("the target is Gradients, and none were saved there")
        own, unreduced = Fields(), Fields()
        for name, member, places, _ in _entries(self._model):
            if member.is_here:
                assign = partial(_set_gradient, member.parameter)
                own[name] = self._deferred(member, partial(self._offer_own, member), assign)
            if name in saved.get("unreduced", ()):
                places = places or Places()
                unreduced[name] = self._deferred(member, places.offer, places.put)
        return Fields(grad=own, unreduced=unreduced)

    def apply(self) -> None:
        clear_unreduced(self._model, with_kept_gradients(self._scope))
        for assign in self._assignments:
            assign()
        for group in flat_groups(self._model):
            group.adopt_gradients()

    def _deferred(
        self, member: Member, content: Callable[[Scope], object], assign: Callable[[Any], None]
    ) -> Branch:
        def rebuild(restored: object) -> None:
            self._assignments.append(partial(assign, restored))

        return _OneGradient(content, rebuild, Stage.GRADIENTS, parameter=member.parameter)

    def _offer_own(self, member: Member, scope: Scope) -> object:
        parameter, saved = member.parameter, scope.saved
        is_missing = saved is None
        self._was_missing.setdefault(id(parameter), is_missing)
        if self._was_missing[id(parameter)] != is_missing:
            raise ContractError("FSDP1 flattens it with parameters of which some have no gradient")
        if is_saved_sparse(saved):
            if saved["size"] != member.shape:
                raise ContractError(f"its shape is {saved['size']}, and not {member.shape}")
            return new_sparse(device_of(parameter))
        if is_saved_subclass(saved):
            return new_subclass(device_of(parameter), like=parameter)
        if not isinstance(saved, Leaf):
            return None
        shape = saved.shape if member.shape is None else member.shape
        dtype = gradient_dtype(parameter) or dtype_of(saved)
        return self._companions.new(member, "grad", saved, shape, dtype)


def _set_gradient(parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
    parameter.grad = gradient
