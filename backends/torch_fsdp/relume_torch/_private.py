"""Every use of torch's private attributes, apart from those in `_private_sharding`."""

import copyreg
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer

from relume_torch._private_sharding import is_fsdp_hook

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
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")

# These override loading only to upgrade the files of early releases.
_UPGRADING = (
    nn.BatchNorm1d._load_from_state_dict,
    nn.InstanceNorm1d._load_from_state_dict,
)


def hides_its_values(tensor: torch.Tensor) -> bool:
    """Say whether a subclass keeps its values somewhere other than in the tensor's storage."""
    dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return dispatches or hasattr(tensor, "local_shards")


def _as_kind_of(values: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    """Give the values as the model's class. `as_subclass` would give a view of them."""
    if type(values) is type(model):
        return values.requires_grad_(model.requires_grad)
    return torch.Tensor._make_subclass(type(model), values, model.requires_grad)


def can_swap(tensor: Any) -> bool:
    return bool(tensor._use_count() <= 1 + tensor.requires_grad)


def swap_in(tensor: Any, values: torch.Tensor) -> None:
    """Give a tensor other values, on any device, while it stays the same object.

    `swap_tensors` would drop its hooks, and refuses the weak references that an RNN holds.
    """
    hooks = {name: getattr(tensor, name) for name in _TENSOR_HOOKS}
    grad_dtype = tensor.grad_dtype if tensor.is_leaf else tensor.dtype
    values = _as_kind_of(values, tensor)
    for slot in copyreg._slotnames(type(tensor)):  # type: ignore[attr-defined]
        if hasattr(values, slot):
            setattr(tensor, slot, getattr(values, slot))
    torch._C._swap_tensor_impl(tensor, values)
    if grad_dtype != tensor.dtype:
        tensor.grad_dtype = grad_dtype
    for name, registered in hooks.items():
        if registered is not None:
            setattr(tensor, name, registered)


def uncoalesced_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return tensor._indices(), tensor._values()


def members(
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


def after_seeding(backend: Any, action: Callable[[], None]) -> None:
    """Run an action now if the device is initialised, and otherwise as its last seeding."""
    backend._lazy_call(action, seed=True)


def loader_position(loader: Any) -> dict[str, Any]:
    """Give a StatefulDataLoader's state. Its own `state_dict` would start an epoch to have one."""
    return dict(loader.next_iter_state or {} if loader._iterator is None else loader.state_dict())


def around_next_start(loader: Any, wrap: Callable[[Callable[[], Any]], Any] | None) -> None:
    """Have `wrap(start)` make the loader's next iterator, just once. None cancels that."""
    loader.__dict__.pop("_get_iterator", None)
    if wrap is not None:
        reference = weakref.ref(loader)

        def start_once() -> Any:
            loader: Any = reference()
            del loader._get_iterator
            return wrap(loader._get_iterator)

        loader._get_iterator = start_once


def end_finished_epoch(iterator: Any) -> None:
    """A lazy sampler would apply the position of a finished epoch to the next, and skip it all."""
    if iterator._finished:
        next(iterator._sampler_iter, None)


def saved_workers(position: dict[str, Any]) -> int | None:
    """Give the number of workers in a StatefulDataLoader's state, if it had started."""
    if "_snapshot" in position:
        return len(position["_snapshot"]["_worker_snapshots"])
    return 0 if "_num_yielded" in position else None
