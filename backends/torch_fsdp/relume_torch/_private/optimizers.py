"""The private attributes of optimizers, schedulers and `GradScaler`."""

from typing import Any

import torch
from torch.optim import Optimizer

_STATE_HOOKS = (
    "_optimizer_state_dict_pre_hooks",
    "_optimizer_state_dict_post_hooks",
    "_optimizer_load_state_dict_pre_hooks",
    "_optimizer_load_state_dict_post_hooks",
)

BOOKKEEPING = {
    "torch:Optimizer": {
        *_STATE_HOOKS,
        "_optimizer_step_pre_hooks",
        "_optimizer_step_post_hooks",
        "_opt_called",
        "_step_supports_amp_scaling",
        "_warned_capturable_if_run_uncaptured",
        "_zero_grad_profile_name",
        "_need_device_dtype_check_for_fused",
    },
    "torch:LBFGS": {"_params", "_numel_cache"},
    "torch:ZeroRedundancyOptimizer": {
        "_all_params",
        "_all_state_dicts",
        "_bucket_assignments_per_rank_cache",
        "_buckets",
        "_default_device",
        "_device_to_params_per_rank_cache",
        "_index_to_param_cache",
        "_is_trainable_mask",
        "_join_config",
        "_optim_constructor",
        "_optim_defaults",
        "_overlap_info",
        "_overlap_with_ddp",
        "_param_to_index_cache",
        "_param_to_rank_cache",
        "_partition_parameters_cache",
        "initialized",
        "optim",
        "parameters_as_bucket_view",
    },
    "torch:GradScaler": {
        "_backoff_factor",
        "_device",
        "_enabled",
        "_growth_factor",
        "_growth_interval",
        "_growth_tracker",
        "_init_growth_tracker",
        "_init_scale",
        "_per_optimizer_states",
        "_scale",
    },
    # These hold the set-up of the process, in objects that look like any other helper.
    "accelerate:AcceleratedOptimizer": {"accelerator_state", "gradient_state", "device_placement"},
    "accelerate:AcceleratedScheduler": {"gradient_state", "split_batches", "step_with_optimizer"},
    "bitsandbytes:Optimizer8bit": {"initialized", "is_paged", "mng", "name2qmap", "page_mng"},
    "lightning:_FabricOptimizer": {"_strategy", "_callbacks"},
    "lightning_fabric:_FabricOptimizer": {"_strategy", "_callbacks"},
    "lightning:LightningOptimizer": {"_strategy"},
    "pytorch_lightning:LightningOptimizer": {"_strategy"},
}
"""By `package:class`, the attributes that a new object sets up, or that are saved another way."""


def customises_state(optimizer: Any) -> bool:
    kind = type(optimizer)
    return bool(
        getattr(kind, "state_dict", None) is not Optimizer.state_dict
        or kind.load_state_dict is not Optimizer.load_state_dict
        # A wrapper need not have run torch's constructor.
        or any(vars(optimizer).get(name) for name in _STATE_HOOKS)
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
