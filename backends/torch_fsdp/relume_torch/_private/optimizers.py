"""The private attributes of optimizers, schedulers and `GradScaler`."""

from typing import Any

import torch
from torch.optim import Optimizer


def customises_state(optimizer: Optimizer) -> bool:
    kind = type(optimizer)
    return bool(
        kind.state_dict is not Optimizer.state_dict
        or kind.load_state_dict is not Optimizer.load_state_dict
        or optimizer._optimizer_state_dict_pre_hooks
        or optimizer._optimizer_state_dict_post_hooks
        or optimizer._optimizer_load_state_dict_pre_hooks
        or optimizer._optimizer_load_state_dict_post_hooks
    )


def local_optimizer(zero: Any) -> Optimizer | None:
    """Give the optimizer of this rank's share of a ZeroRedundancyOptimizer, if it has one."""
    return None if zero._overlap_with_ddp else zero.optim


def inner_schedulers(scheduler: object) -> list[object]:
    return getattr(scheduler, "_schedulers", [])


def is_mid_step(scaler: Any) -> bool:
    """Say whether `unscale_` or `step` has been called since the last `update`."""
    states = scaler._per_optimizer_states.values() if scaler.is_enabled() else ()
    return any(state["stage"].name != "READY" for state in states)


def make_ready(scaler: Any) -> None:
    """Forget any step in progress, and let `step` come before the first `scale`."""
    if scaler.is_enabled():
        scaler._per_optimizer_states.clear()
        if scaler._scale is None:
            scaler._lazy_init_scale_growth_tracker(torch.device(scaler._device))
