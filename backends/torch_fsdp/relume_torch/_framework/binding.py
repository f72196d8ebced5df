"""Pairs an optimizer's parameters and groups with saved ones, in relume's layout or torch's."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from relume import ContractError, Leaf
from relume.plugin import Keys, Scope, spell
from relume_torch._framework.classes import class_name
from relume_torch._framework.holders import unwrap_optimizer
from relume_torch._framework.live_optimizer import LiveOptimizer, Trained
from relume_torch._private.modules import WRAPPERS

_IMPLEMENTATION = {"params", "foreach", "fused", "capturable", "differentiable", "maximize"}
"""Arguments that many optimizers share, and that therefore say nothing about the class."""
_ELEMENTWISE = {
    "acc_delta",
    "ax",
    "exp_avg",
    "exp_avg_sq",
    "exp_inf",
    "grad_avg",
    "max_exp_avg_sq",
    "momentum_buffer",
    "prev",
    "square_avg",
    "step_size",
    "sum",
    "variance",
}
"""The slots of torch's optimizers that have their parameter's shape."""
_MAX_LISTED = 20


class Binding(NamedTuple):
    """Where the saved optimizer has each of the live one's parameters and groups."""

    saved_keys: dict[Keys, Keys]
    """The keys within the saved `state`, by the parameter's ID."""
    saved_group: dict[int, int]
    """The saved index of each group."""


class GroupPair(NamedTuple):
    """The index of one parameter's group, in the live optimizer and in the saved one."""

    name: str
    now: int
    before: int


class _SavedParameter(NamedTuple):
    """An entry of an ordinary `state_dict`. Without `param_names`, its name is its key."""

    group: int
    key: Any
    name: Any


def bind_foreign(live: LiveOptimizer, trained: Sequence[Trained], scope: Scope) -> Binding:
    """Bind an ordinary `state_dict`: by name if it has names, and otherwise by position."""
    groups, state = scope.saved["param_groups"], scope.saved.get("state") or {}
    listed = _saved_parameters(groups)
    if listed and all(isinstance(saved.name, str) for saved in listed):
        matches = _by_name(listed, trained)
    else:
        matches = _by_position(listed, trained, scope)
    # A group may list the key 0 where the state has "0", as after a trip through DCP.
    state_keys = {str(key): key for key in state}
    saved_keys: dict[Keys, Keys] = {}
    pairs = []
    for own, saved in zip(trained, matches, strict=True):
        saved_keys[own.keys] = (state_keys.get(str(saved.key), saved.key),)
        pairs.append(GroupPair(spell(own.keys), now=own.group, before=saved.group))
    saved_group = pair_groups(pairs, groups, live.own_groups, scope)
    innermost = unwrap_optimizer(live.holder)[-1]
    for now, before in saved_group.items():
        check_class(innermost, live.holder.param_groups[now], groups[before])
    return Binding(saved_keys, saved_group)


def pair_groups(
    pairs: Sequence[GroupPair], saved: Sequence[Any], own: Sequence[Any], scope: Scope
) -> dict[int, int]:
    """Give the saved index of each group. Groups may change places, but not members."""
    remedy = "divide the parameters into groups as before, or leave the optimizer out"
    if len(saved) != len(own):
        raise ContractError(
            f"it was saved with {len(saved)} parameter groups, and has {len(own)}; {remedy}"
        )
    # A group's first parameter says which saved group it is. An empty one stays where it is.
    by_first: dict[int, int] = {}
    for pair in pairs:
        by_first.setdefault(pair.now, pair.before)
    order = {now: by_first.get(now, now) for now in range(len(own))}
    moves = [f"{name} (group {before}, now {now})" for name, now, before in pairs if now != before]
    moved = ", ".join(moves[:_MAX_LISTED])
    is_permutation = set(order.values()) == set(order)
    if not is_permutation or any(order[pair.now] != pair.before for pair in pairs):
        raise ContractError(f"parameters have changed group: {moved}; {remedy}")
    if moved and any("initial_lr" in group for group in saved):
        raise ContractError(
            "its parameter groups are in another order, and a scheduler knows them by position; "
            f"put them in the saved order: {moved}"
        )
    if moved:
        scope.warn("its parameter groups are in another order; each gets its own options back")
    return order


def _saved_parameters(groups: Sequence[Any]) -> list[_SavedParameter]:
    listed = []
    for index, group in enumerate(groups):
        if not (isinstance(group, dict) and isinstance(group.get("params"), list | tuple)):
            raise ContractError("its param_groups do not list their parameters as torch's do")
        names = group.get("param_names") or group["params"]
        for key, name in zip(group["params"], names, strict=False):
            listed.append(_SavedParameter(index, key, name))
    return listed


def _by_name(listed: list[_SavedParameter], trained: Sequence[Trained]) -> list[_SavedParameter]:
    """Match the longest ending of each ID: `model/0.weight` is `model.0.weight` or `0.weight`.

    Names as they were saved come first, and then names without the segments that wrappers add.
    """
    added = {wrapper.attribute for wrapper in WRAPPERS}
    exact = {saved.name: saved for saved in listed}
    unwrapped = {
        ".".join(part for part in name.split(".") if part not in added): saved
        for name, saved in exact.items()
    }
    matches = []
    for _, keys, _ in trained:
        endings = [".".join(map(str, keys[start:])) for start in range(len(keys))]
        found = [known[name] for known in (exact, unwrapped) for name in endings if name in known]
        if not found:
            raise ContractError(f"it was saved without {spell(keys)}; give it the same parameters")
        matches.append(found[0])
    if len({saved.name for saved in matches}) < len(matches):
        raise ContractError("the saved names do not tell its parameters apart; leave it out")
    return matches


def _by_position(
    listed: list[_SavedParameter], trained: Sequence[Trained], scope: Scope
) -> list[_SavedParameter]:
    if any(entry.member.is_packed for entry in trained):
        raise ContractError("the file names no parameters, and FSDP1 has changed their positions")
    if len(listed) != len(trained):
        raise ContractError(
            f"it was saved with {len(listed)} parameters, and has {len(trained)}; give it the "
            "same parameters in the same order"
        )
    scope.warn("the file names no parameters, so its state is bound by position")
    return listed


def check_shapes(shape: tuple[int, ...], slots: dict[Any, Any]) -> None:
    """Refuse slots of torch's own optimizers that belong to a parameter of another shape."""
    factored = {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, *shape[-1:])}
    for name, leaf in slots.items():
        expected = shape if name in _ELEMENTWISE else factored.get(name)
        if isinstance(leaf, Leaf) and expected not in (None, leaf.shape):
            raise ContractError(
                f"the saved {name} has the shape {leaf.shape}, and its parameter has {shape}; give "
                "the optimizer the same parameters in the same order, or name it in keep="
            )


def looks_elementwise(shape: tuple[int, ...] | None, slots: object) -> bool:
    """Say whether slots show no sign of being flattened, or projected by a helper object."""
    if shape is None or not isinstance(slots, dict):
        return False
    return all(
        len(part.shape) == len(shape) or name not in _ELEMENTWISE
        if isinstance(part, Leaf)
        else not hasattr(part, "__dict__")
        for name, part in slots.items()
    )


def check_class(optimizer: Optimizer, own: dict[str, Any], saved: dict[str, Any]) -> None:
    """The file names no class, but each of torch's optimizers has options that others lack."""
    unknown = (saved.keys() & _known_options()) - own.keys()
    # Adam and AdamW have the same options, and differ in the value of this one.
    if "decoupled_weight_decay" in own and isinstance(optimizer, torch.optim.Adam):
        decoupled = own["decoupled_weight_decay"]
        if saved.get("decoupled_weight_decay", decoupled) != decoupled:
            unknown.add("decoupled_weight_decay")
    if unknown:
        raise ContractError(
            f"it was saved from another class than {class_name(optimizer)}, to judge by the "
            f"options {sorted(unknown)}; build the same optimizer, or leave it out of the target"
        )


@cache
def _known_options() -> set[str]:
    classes = [kind for kind in vars(torch.optim).values() if isinstance(kind, type)]
    names = {name for kind in classes for name in inspect.signature(kind).parameters}
    return names - _IMPLEMENTATION
