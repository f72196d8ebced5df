"""What steers an optimizer: schedulers of its rate, and the scaler of its loss."""

import inspect
from functools import partial
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from relume import ContractError, UnsupportedError
from relume.plugin import Branch, Fields, Scope, Stage
from relume_torch._private.optimizers import inner_schedulers, is_mid_step, make_ready

_KIND = "torch.optim.lr_scheduler:"


def describe_scheduler(scheduler: LRScheduler) -> Branch:
    functions: dict[str, object] = {}

    def content(scope: Scope) -> Fields:
        state, name = Fields(scheduler.state_dict()), _full_name(scheduler)
        # Functions are the program's and not the run's, as LambdaLR holds too.
        functions.update({key: state.pop(key) for key in [*state] if _is_code(state[key])})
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
        # A bare state_dict names no class. Releases of torch differ in private settings only.
        settings = {str(key) for key in saved if not str(key).startswith("_")} - {"verbose"}
        expected = {key for key in own if not key.startswith("_")}
        if settings - expected and expected - settings:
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


def describe_scaler(scaler: torch.amp.GradScaler) -> Branch:
    def content(scope: Scope) -> dict[str, object]:
        if not scope.restoring and is_mid_step(scaler):
            raise UnsupportedError(
                f"{scope.path} is in the middle of a step; save before unscale_() or after update()"
            )
        state = scaler.state_dict()
        if scope.restoring and not (
            isinstance(scope.saved, dict) and scope.saved.keys() == state.keys()
        ):
            raise ContractError(
                f"the target is a GradScaler with enabled={scaler.is_enabled()}, and the saved "
                "one was not; build it the same, or leave it out of the target"
            )
        return state

    def rebuild(state: dict[str, Any]) -> object:
        scaler.load_state_dict(state)
        make_ready(scaler)
        return scaler

    return Branch(content, rebuild, Stage.STATE, replaced=True)
