"""Copies of a module that have no data, on which transformers' own code can do no harm."""

from copy import copy
from typing import Any

import torch
from torch import nn

from relume_torch.wrappers import unwrap


def twin_of(module: nn.Module) -> Any:
    """Give the module as its class made it: on the meta device, unsharded, and with no wrappers."""
    module = unwrap(module)
    kind = type(module)
    # FSDP2 gives a module a new class, and transformers looks its tables up by class.
    is_sharded = any(base.__name__ == "FSDPModule" for base in kind.__bases__)
    twin: nn.Module = object.__new__(kind.__bases__[-1] if is_sharded else kind)
    own = vars(twin)
    own.update({name: _unshared(value) for name, value in vars(module).items()})
    for registry in ("_parameters", "_buffers"):
        own[registry] = {name: _without_data(tensor) for name, tensor in own[registry].items()}
    own["_modules"] = {
        name: None if child is None else twin_of(child) for name, child in own["_modules"].items()
    }
    return twin


def _unshared(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return _without_data(value)
    return copy(value) if isinstance(value, dict | list | set) else value


def _without_data(tensor: torch.Tensor | None) -> torch.Tensor | None:
    if tensor is None:
        return None
    shape = (0,) if nn.parameter.is_lazy(tensor) else tensor.shape
    empty = torch.empty(shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(empty, requires_grad=False) if isinstance(tensor, nn.Parameter) else empty


def tensors_of(twin: nn.Module) -> dict[str, torch.Tensor]:
    """Give what a `state_dict` would, without running any hook of the real module."""
    unsaved = non_persistent_buffers(twin)
    tensors = [
        *twin.named_parameters(remove_duplicate=False),
        *twin.named_buffers(remove_duplicate=False),
    ]
    return {name: tensor for name, tensor in tensors if name not in unsaved}


def non_persistent_buffers(twin: nn.Module) -> set[str]:
    return {
        f"{prefix}.{name}".removeprefix(".")
        for prefix, module in twin.named_modules(remove_duplicate=False)
        for name, _ in module.named_buffers(recurse=False, remove_duplicate=False)
        if name in vars(module)["_non_persistent_buffers_set"]
    }
