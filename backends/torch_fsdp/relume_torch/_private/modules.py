"""The private attributes of modules, and of the classes that wrap them."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, cast

import torch
from torch import nn

from relume_torch._private.fsdp2 import is_fsdp_hook

WRAPPERS = (
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch.nn.parallel", "DataParallel", "module"),
    ("torch.distributed.fsdp", "FullyShardedDataParallel", "_fsdp_wrapped_module"),
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
)
"""The module and name of each class that wraps a model, and the attribute that holds the model."""

EXTRA_STATE = "_extra_state"


# These override loading only to upgrade the files of early releases.
_UPGRADING = (
    nn.BatchNorm1d._load_from_state_dict,
    nn.InstanceNorm1d._load_from_state_dict,
)


def module_parts(
    module: nn.Module,
) -> tuple[Mapping[str, Any], Mapping[str, Any], Iterable[str], Mapping[str, Any]]:
    """Give a module's own parameters, buffers, names of non-persistent buffers, and children."""
    return module._parameters, module._buffers, module._non_persistent_buffers_set, module._modules


def customises_saving(module: nn.Module) -> bool:
    hooked = _has_hooks(module._state_dict_hooks, module._state_dict_pre_hooks)
    return hooked or _overrides(cast(type, type(module)))[0] or "state_dict" in module.__dict__


def customises_loading(module: nn.Module) -> bool:
    hooked = _has_hooks(module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks)
    return hooked or _overrides(cast(type, type(module)))[1]


def _has_hooks(some: Mapping[int, Any], others: Mapping[int, Any]) -> bool:
    return bool(some or others) and not all(map(is_fsdp_hook, [*some.values(), *others.values()]))


@cache
def _overrides(kind: Any) -> tuple[bool, bool]:
    if issubclass(kind, torch.jit.ScriptModule):
        return False, False
    saving = kind.state_dict, kind._save_to_state_dict
    return (
        saving != (nn.Module.state_dict, nn.Module._save_to_state_dict),
        kind.load_state_dict is not nn.Module.load_state_dict
        or kind._load_from_state_dict not in (nn.Module._load_from_state_dict, *_UPGRADING),
    )
