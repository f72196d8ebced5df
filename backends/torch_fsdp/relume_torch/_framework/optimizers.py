"""Optimizers, with their state bound to parameter IDs.

The saved tree is `class`, `param_groups` (the options of each group), and `group_of` and `state`,
both arranged by ID so that the stages of a pipeline unite. The other keys are there when needed:

- `position_of`, if the order of the parameters matters, or is not that of `group_of`;
- `extra`, the rest of a `state_dict` that has torch's layout;
- `attributes` and `state_dict`, as in `remainder`. An inner optimizer is one of the attributes;
- `wrappers`, the same for each wrapper that passes the optimizer through, by its class;
- `layout`, how a wrapper's own `state_dict` arranges its optimizers, for a `.pt` file to show;
- `parameters`, those that no model has, such as a wrapper's master weights;
- `raw_slots`, if the slots are not those of its `state_dict`, because that leaves some out;
- `shares_slots`, if the slots are under the wrapper around it. A shared group has no options here.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer

from relume.plugin import Array, Branch, Fields, Scope, Stage, nest
from relume_torch._formats.torch.optimizers import flatten
from relume_torch._framework.attributes import attributes_of, held_by
from relume_torch._framework.holders import (
    all_optimizers,
    is_optimizer,
    is_scheduler,
    optimizers_in,
    unwrap_optimizer,
)
from relume_torch._framework.live_optimizer import (
    LONE_SLOT,
    UNNAMED,
    LiveOptimizer,
    Trained,
    is_filled,
    options_of,
)
from relume_torch._framework.members import Member, members_of
from relume_torch._framework.optimizer_target import OptimizerTarget
from relume_torch._framework.owner import Owner
from relume_torch._framework.packing import Packer
from relume_torch._framework.positional import describe_positional
from relume_torch._framework.remainder import list_remainder, list_wrappers
from relume_torch._framework.schedulers import describe_scheduler
from relume_torch._framework.values import constant
from relume_torch._framework.wrapper_layout import layout_of_wrapper


def describe_optimizer(optimizer: Any, around: frozenset[int] = frozenset()) -> Branch:
    """`around` has the IDs of the objects that hold this one, and of their groups and slots."""
    load: Any = None

    def content(scope: Scope) -> object:
        nonlocal load
        layers = unwrap_optimizer(optimizer)
        if scope.restoring and (positional := describe_positional(layers, scope)):
            load = constant(None)
            return positional
        as_one = scope.restoring and _was_saved_as_one(layers, scope.saved, around)
        live = LiveOptimizer(
            optimizer if as_one else layers[-1], around, scope.saved, as_one=as_one
        )
        among = scope.saved.get("group_of") if scope.restoring else None
        needs_model = not around and _needs_model(optimizer)
        layers = [optimizer] if as_one else layers
        if live.holder is not live.optimizer:
            layers.append(live.holder)
        owner = Owner(
            layers=layers,
            scope=scope,
            describe_inner=_describe_inner,
            around=around | _ids_of(layers),
            trained=live.trained(scope, among, needs_model=needs_model),
        )
        if not owner.trained:
            owner.inner = _trained_inside(live.holder, scope)
        if not scope.restoring:
            return _list(live, owner, is_outermost=not around)
        target = OptimizerTarget(live, owner)
        load = target.apply
        return target.offer()

    def rebuild(restored: object) -> object:
        load(restored)
        return optimizer

    def functions() -> dict[str, object]:
        """Its hooks are among its attributes."""
        own = attributes_of(unwrap_optimizer(optimizer)[-1])
        return {name: part for name, part in own.items() if name != "state"}

    return Branch(content, rebuild, Stage.OPTIMIZER, functions=None if around else functions)


def _needs_model(optimizer: Any) -> bool:
    """Say whether all its parameters must be in the state. A wrapper may have private ones."""
    if not isinstance(optimizer, Optimizer):
        return False
    held = set(map(id, held_by(optimizer))) if optimizers_in(optimizer) else set()
    groups = getattr(unwrap_optimizer(optimizer)[-1], "param_groups", ())
    return held.isdisjoint(id(parameter) for group in groups for parameter in group["params"])


def _trained_inside(container: object, scope: Scope) -> list[Trained]:
    found = []
    for index, inner in enumerate(all_optimizers(container)[1:]):
        for group in getattr(inner, "param_groups", ()):
            for member in (member for own in group["params"] for member in members_of(own)):
                if (keys := scope.id_of(member.identity)) is not None:
                    found.append(Trained(index, keys, member))
    return found


def _describe_inner(value: object, around: frozenset[int]) -> Branch | None:
    if is_optimizer(value):
        return describe_optimizer(value, around)
    return describe_scheduler(value, around) if is_scheduler(value) else None


def _was_saved_as_one(layers: Sequence[object], saved: Any, around: frozenset[int]) -> bool:
    """Say whether the saved tree has a wrapper as its `state_dict` shows it, and not its parts.

    That is so in other tools' files, and in checkpoints from before attributes were stored.
    """
    if "class" not in saved:
        return True
    if around or saved.keys() & {"attributes", "state_dict", "wrappers"}:
        return False
    return len(layers) == 1 or saved["class"] == type(layers[0]).__name__


def _ids_of(layers: Sequence[object]) -> set[int]:
    parts = list(layers)
    for layer in layers:
        own = attributes_of(layer)
        parts += [own[name] for name in ("param_groups", "state", "defaults") if name in own]
        parts += getattr(layer, "param_groups", ())
    return set(map(id, parts))


def _list(live: LiveOptimizer, owner: Owner, *, is_outermost: bool) -> Fields:
    trained, exact = owner.trained, Packer(owner, strict=True)
    state = {}
    for _, keys, member in trained:
        slots = live.slots.get(member.parameter)
        if is_filled(slots) and member.is_here:
            state[keys] = _slots(exact, member, slots)
    fields = Fields({"class": live.name})
    fields["param_groups"] = [
        Fields((name, exact.pack(part, name)) for name, part in options_of(group).items())
        for group in live.groups
    ]
    fields["group_of"] = nest((entry.keys, entry.group) for entry in trained)
    fields["state"] = nest(state)
    if live.extra:
        fields["extra"] = Branch(constant(exact.pack(live.extra, "extra")), dict, replaced=True)
    if unnamed := {keys: member.parameter for _, keys, member in trained if keys[0] == UNNAMED}:
        fields["parameters"] = nest(unnamed)
    if live.bypasses_state_dict:
        fields["raw_slots"] = True
    if live.shares_slots:
        fields["shares_slots"] = True
    if live.has_stray_slots():
        owner.scope.warn("it has slots for tensors that are in none of its groups; they are lost")
    fields.update(list_remainder(owner, live.holder, with_state_dict=live.hides_state_dict))
    if wrappers := list_wrappers(owner, with_state_dict=True):
        fields["wrappers"] = wrappers
    if is_outermost and (layout := layout_of_wrapper(owner.layers[0], live.holder)) is not None:
        fields["layout"] = layout
    if isinstance(live.optimizer, LBFGS) or _is_shuffled(trained, fields["group_of"]):
        fields["position_of"] = nest((entry.keys, n) for n, entry in enumerate(trained))
    return fields


def _slots(packer: Packer, member: Member, slots: object) -> object:
    """Some optimizers keep a tensor or an object for each parameter, in place of a dict."""
    if not isinstance(slots, dict):
        slots = {LONE_SLOT: slots}
    fields, parameters = Fields(), packer.parameters
    for name, part in slots.items():
        needs_packing = type(part) is not torch.Tensor or id(part) in parameters
        fields[name] = described = member.describe(
            packer.pack(part, name) if needs_packing else part
        )
        if isinstance(described, Array):
            described.role = "slot"
    return fields


def _is_shuffled(trained: Sequence[Trained], group_of: object) -> bool:
    """Say whether arranging by ID has lost the order of the parameters within a group."""
    by_group = sorted(flatten(group_of), key=itemgetter(1))
    return [keys for keys, _ in by_group] != [entry.keys for entry in trained]
