"""`GradScaler`, which can be saved only between steps."""

from typing import Any

import torch

from relume import ContractError, UnsupportedError
from relume.plugin import Branch, Scope, Stage
from relume_torch._private.optimizers import is_mid_step, make_ready


def describe_scaler(scaler: torch.amp.GradScaler) -> Branch:
    def content(scope: Scope) -> dict[str, object]:
        if not scope.restoring and is_mid_step(scaler):
            raise UnsupportedError(
                f"{scope.path} is in the middle of a step; save before unscale_() or after update()"
            )
        state = scaler.state_dict()
        is_alike = isinstance(scope.saved, dict) and scope.saved.keys() == state.keys()
        if scope.restoring and not is_alike:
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
