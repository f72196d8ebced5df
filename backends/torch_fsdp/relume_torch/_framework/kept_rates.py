"""Notices a learning rate that `keep` spares, and that a restored scheduler then overwrites."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

from torch.optim import Optimizer, lr_scheduler

from relume.plugin import Scope
from relume_torch._framework.holders import all_optimizers, is_optimizer
from relume_torch._private.optimizers import inner_schedulers

_RELATIVE = (
    lr_scheduler.ConstantLR,
    lr_scheduler.ExponentialLR,
    lr_scheduler.LinearLR,
    lr_scheduler.MultiplicativeLR,
    lr_scheduler.MultiStepLR,
    lr_scheduler.PolynomialLR,
    lr_scheduler.ReduceLROnPlateau,
    lr_scheduler.StepLR,
)
"""These multiply the rate that they find. Others work it out from settings of their own."""

_KEPT: WeakSet[Optimizer] = WeakSet()
"""The optimizers whose last restore left them a rate of their own. Schedulers load after them."""


def note_rates(optimizer: object, *, kept: bool) -> None:
    for holder in _optimizers_of(optimizer):
        if kept:
            _KEPT.add(holder)
        else:
            _KEPT.discard(holder)


def warn_of_kept_rates(scheduler: Any, scope: Scope) -> None:
    if _is_relative(scheduler):
        return
    kept_whole = [
        own for kept in scope.kept() if is_optimizer(kept) for own in _optimizers_of(kept)
    ]
    if not any(own in _KEPT or own in kept_whole for own in _optimizers_of(scheduler)):
        return
    scope.warn(
        f"keep= spares the optimizer's rate, but this {type(scheduler).__name__} was restored, and "
        "sets the rate from its saved settings at its next step. For a new rate that lasts, name "
        f"'{scope.path}' and the optimizer's 'param_groups/*/*lr' in keep=, and then call the "
        "scheduler's step() once for each step that is done"
    )


def _is_relative(scheduler: object) -> bool:
    if type(scheduler) is lr_scheduler.ChainedScheduler:
        return all(map(_is_relative, inner_schedulers(scheduler)))
    return type(scheduler) in _RELATIVE


def _optimizers_of(value: object) -> Iterable[Optimizer]:
    return [holder for holder in all_optimizers(value) if isinstance(holder, Optimizer)]
