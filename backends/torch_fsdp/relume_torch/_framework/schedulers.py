"""Schedulers of an optimizer's rate. The rate itself is the optimizer's state."""

import inspect
from functools import partial
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from relume import ContractError
from relume.plugin import Branch, Fields, Scope, Stage
from relume_torch._private.optimizers import inner_schedulers

_KIND = "torch.optim.lr_scheduler:"


def describe_scheduler(scheduler: LRScheduler) -> Branch:
    functions: dict[str, object] = {}

    def content(scope: Scope) -> Fields:
        state, name = Fields(scheduler.state_dict()), _full_name(scheduler)
        # A function is code and not state, so the target keeps its own, as with LambdaLR.
        for key in list(state):
            if _is_code(state[key]):
                functions[key] = state.pop(key)
        state.kind = _KIND + name
        if scope.restoring:
            _check_scheduler(scope.saved, state, name)
        return state

    def rebuild(state: dict[str, Any]) -> object:
        scheduler.load_state_dict({**state, **functions})
        return scheduler

    return Branch(content, rebuild, Stage.STATE, replaced=True)


def _is_code(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_code, value))
    return inspect.isroutine(value) or isinstance(value, partial)


def _full_name(scheduler: object) -> str:
    inner = ", ".join(map(_full_name, inner_schedulers(scheduler)))
    return f"{type(scheduler).__name__}({inner})" if inner else type(scheduler).__name__


def _check_scheduler(saved: object, own: Fields, name: str) -> None:
    if not isinstance(saved, dict):
        raise ContractError(f"the target is a {name}, and no scheduler was saved there")
    if kind := getattr(saved, "kind", ""):
        if kind != own.kind:
            raise ContractError(
                f"it was saved from a {kind.removeprefix(_KIND)!a}, and the target is a {name!a}; "
                "build the same scheduler"
            )
    else:
        # A bare state_dict names no class, so the names of its public settings have to tell.
        settings = {str(key) for key in saved if not str(key).startswith("_")} - {"verbose"}
        expected = {key for key in own if not key.startswith("_")}
        if not (settings <= expected or expected <= settings):
            raise ContractError(
                f"it was saved with the settings {sorted(settings)!a}, and a {name} has "
                f"{sorted(expected)}; build the same scheduler"
            )
    before, now = saved.get("base_lrs"), own.get("base_lrs")
    if isinstance(before, list) and isinstance(now, list) and len(before) != len(now):
        raise ContractError(
            f"it was saved for {len(before)} parameter groups, and the target has {len(now)}; "
            "build the same groups"
        )
