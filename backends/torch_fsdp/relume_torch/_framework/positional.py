"""Restores an optimizer from a `state_dict` that only its own `load_state_dict` can read."""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from relume import ContractError
from relume.plugin import Branch, Scope, Stage
from relume_torch._framework.binding import check_class
from relume_torch._framework.classes import class_name
from relume_torch._framework.holders import optimizers_in
from relume_torch._framework.live_optimizer import has_torch_layout
from relume_torch._framework.unpacking import refuse_unmade
from relume_torch._private.optimizers import customises_state


def describe_positional(layers: Sequence[Any], scope: Scope) -> Branch | None:
    """Give None if the saved tree can be bound to parameters. Refuse what is no optimizer's."""
    optimizer, saved = layers[0], scope.saved
    has_groups = isinstance(saved, dict) and isinstance(saved.get("param_groups"), list)
    if has_groups and "class" in saved:
        return None
    is_subclass = isinstance(optimizer, Optimizer)
    own: Any = None
    if hasattr(optimizer, "load_state_dict") and customises_state(optimizer):
        if is_subclass and has_groups:
            return None
        own = optimizer.state_dict()
    elif has_groups and is_subclass:
        return None
    if not _is_alike(own, saved) or (is_subclass and has_torch_layout(own)):
        raise ContractError(
            f"the target is a {class_name(layers[-1])}, and no such optimizer was saved there"
        )
    refuse_unmade(saved, own, scope.trust)
    if has_groups and has_torch_layout(own) and not optimizers_in(layers[-1]):
        for group, saved_group in zip(own["param_groups"], saved["param_groups"], strict=False):
            check_class(layers[-1], group, saved_group)
    if is_subclass:
        scope.warn("its state_dict has a layout of its own, so its state is bound by position")
    return Branch(lambda scope: own, optimizer.load_state_dict, Stage.OPTIMIZER, replaced=True)


def _is_alike(own: object, saved: object) -> bool:
    if isinstance(own, dict):
        return isinstance(saved, dict) and (not own or not saved or bool(own.keys() & saved.keys()))
    return own is not None and saved is not None and not isinstance(saved, dict)
