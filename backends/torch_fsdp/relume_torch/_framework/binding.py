"""Pairs an optimizer's parameters and groups with saved ones, in relume's layout or torch's."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch.optim import Optimizer

from relume import ContractError, Leaf
from relume.plugin import Keys, Scope, spell
from relume_torch._framework.members import Member
from relume_torch._framework.values import class_name
from relume_torch._private.modules import WRAPPERS

Members = Sequence[tuple[int, Keys, Member]]

_IMPLEMENTATION = {"params", "foreach", "fused", "capturable", "differentiable", "maximize"}
_ELEMENTWISE = {
    *("acc_delta", "ax", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq"),
    *("momentum_buffer", "prev", "square_avg", "step_size", "sum", "variance"),
}


def bind_foreign(
    optimizer: Optimizer, members: Members, scope: Scope
) -> tuple[dict[Keys, Keys], dict[int, int]]:
    """In an ordinary `state_dict`, find each parameter's key and each group's index."""
    groups, state = scope.saved["param_groups"], scope.saved.get("state") or {}
    if not all(isinstance(g, dict) and isinstance(g.get("params"), list | tuple) for g in groups):
        raise ContractError("its param_groups do not list their parameters as torch's do")
    entries = [
        (index, key, name)
        for index, group in enumerate(groups)
        for key, name in zip(
            group["params"], group.get("param_names") or group["params"], strict=False
        )
    ]
    if entries and all(isinstance(name, str) for _, _, name in entries):
        chosen = _by_name(entries, members)
    else:
        chosen = _by_position(entries, members, scope)
    spelling = {str(key): key for key in state}
    places: dict[Keys, Keys] = {}
    for (_, keys, _), (_, key, _) in zip(members, chosen, strict=True):
        places[keys] = (spelling.get(str(key), key),)
    pairs = [(own[0], saved[0], spell(own[1])) for own, saved in zip(members, chosen, strict=True)]
    order = pair_groups(pairs, groups, optimizer.param_groups, scope)
    for now, before in order.items():
        _check_class(optimizer, optimizer.param_groups[now], groups[before])
    return places, order


def pair_groups(
    pairs: Sequence[tuple[int, int, str]], saved: Sequence[Any], own: Sequence[Any], scope: Scope
) -> dict[int, int]:
    """Give the saved index of each group, from each parameter's two indices and its name."""
    remedy = "divide the parameters into groups as before, or leave the optimizer out"
    if len(saved) != len(own):
        raise ContractError(
            f"it was saved with {len(saved)} parameter groups, and has {len(own)}; {remedy}"
        )
    order: dict[int, int] = {}
    for now, before, _ in pairs:
        order.setdefault(now, before)
    moved = [f"{name} (group {before}, now {now})" for now, before, name in pairs if now != before]
    order = {now: order.get(now, now) for now in range(len(own))}
    if {*order.values()} != {*order} or any(order[now] != before for now, before, _ in pairs):
        raise ContractError(f"parameters have changed group: {', '.join(moved[:20])}; {remedy}")
    if moved and any("initial_lr" in group for group in saved):
        raise ContractError(
            "its parameter groups are in another order, and a scheduler knows them by position; "
            f"put them in the saved order: {', '.join(moved[:20])}"
        )
    if moved:
        scope.warn("its parameter groups are in another order; each gets its own options back")
    return order


def _by_name(entries: list[tuple[int, Any, Any]], members: Members) -> list[tuple[int, Any, Any]]:
    added = {attribute for _, _, attribute in WRAPPERS}
    exact = {entry[2]: entry for entry in entries}
    unwrapped = {
        ".".join(part for part in name.split(".") if part not in added): entry
        for name, entry in exact.items()
    }
    chosen = []
    for _, keys, _ in members:
        names = [".".join(map(str, keys[start:])) for start in range(len(keys))]
        found = [known[name] for known in (exact, unwrapped) for name in names if name in known]
        if not found:
            raise ContractError(f"it was saved without {spell(keys)}; give it the same parameters")
        chosen.append(found[0])
    if len({name for _, _, name in chosen}) < len(chosen):
        raise ContractError("the saved names do not tell its parameters apart; leave it out")
    return chosen


def _by_position(
    entries: list[tuple[int, Any, Any]], members: Members, scope: Scope
) -> list[tuple[int, Any, Any]]:
    if any(member.is_packed for _, _, member in members):
        raise ContractError("the file names no parameters, and FSDP1 has changed their positions")
    if len(entries) != len(members):
        raise ContractError(
            f"it was saved with {len(entries)} parameters, and has {len(members)}; give it the "
            "same parameters in the same order"
        )
    scope.warn("the file names no parameters, so its state is bound by position")
    return entries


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


def _check_class(optimizer: Optimizer, own: dict[str, Any], saved: dict[str, Any]) -> None:
    """The file names no class, but each of torch's optimizers has options that others lack."""
    alien = (saved.keys() & _known_options()) - own.keys()
    if "decoupled_weight_decay" in own and isinstance(optimizer, torch.optim.Adam):
        decoupled = own["decoupled_weight_decay"]
        if saved.get("decoupled_weight_decay", decoupled) != decoupled:
            alien.add("decoupled_weight_decay")
    if alien:
        raise ContractError(
            f"it was saved from another class than {class_name(optimizer)}, to judge by the "
            f"options {sorted(alien)}; build the same optimizer, or leave it out of the target"
        )


@cache
def _known_options() -> set[str]:
    classes = [kind for kind in vars(torch.optim).values() if isinstance(kind, type)]
    names = {name for kind in classes for name in inspect.signature(kind).parameters}
    return names - _IMPLEMENTATION
