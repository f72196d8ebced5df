"""`GradScaler`, which can be saved only between steps. A subclass's attributes are saved too."""

from typing import Any

import torch

from relume import ContractError, UnsupportedError
from relume.plugin import Branch, Scope, Stage
from relume_torch._framework.companions import Companions
from relume_torch._framework.owner import Owner
from relume_torch._framework.packing import Packer
from relume_torch._framework.unpacking import Unpacker, settle
from relume_torch._private.optimizers import is_mid_step, make_ready

_ATTRIBUTES = "attributes"


def describe_scaler(scaler: torch.amp.GradScaler) -> Branch:
    def content(scope: Scope) -> dict[str, object]:
        owner = Owner([scaler], scope, around=frozenset({id(scaler)}))
        return _offer(scaler, owner) if scope.restoring else _list(scaler, owner)

    def rebuild(state: dict[str, Any]) -> object:
        attributes = state.pop(_ATTRIBUTES, None)
        scaler.load_state_dict(state)
        settle(attributes)
        make_ready(scaler)
        return scaler

    return Branch(content, rebuild, Stage.STATE, replaced=True)


def _list(scaler: torch.amp.GradScaler, owner: Owner) -> dict[str, object]:
    if is_mid_step(scaler):
        raise UnsupportedError(
            f"{owner.scope.path} is in the middle of a step; save before unscale_() or after "
            "update()"
        )
    state, packer = dict(scaler.state_dict()), Packer(owner)
    if attributes := packer.attributes(scaler):
        state[_ATTRIBUTES] = attributes
    packer.report()
    return state


def _offer(scaler: torch.amp.GradScaler, owner: Owner) -> dict[str, object]:
    state, saved = dict(scaler.state_dict()), owner.scope.saved
    if not isinstance(saved, dict) or saved.keys() - {_ATTRIBUTES} != state.keys():
        raise ContractError(
            f"the target is a GradScaler with enabled={scaler.is_enabled()}, and the saved "
            "one was not; build it the same, or leave it out of the target"
        )
    if _ATTRIBUTES in saved:
        state[_ATTRIBUTES] = Unpacker(owner, Companions()).attributes(saved[_ATTRIBUTES], scaler)
    return state
