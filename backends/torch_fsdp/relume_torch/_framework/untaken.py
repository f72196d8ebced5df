"""Entries that a module puts in its `state_dict`, and that its `load_state_dict` passes over.

The scales of a 4-bit weight are such. Each is put back where it came from, and is then looked for
in a new `state_dict`.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from relume_torch._framework.tensors import local_part
from relume_torch._private.tensors import tree_leaves

QUANT_STATE = "quant_state"


def put_back(
    modules: Mapping[str, nn.Module], restored: Mapping[str, Any], given: Mapping[str, Any]
) -> None:
    """`modules` are by prefix. `given` is their `state_dict`, whose tensors may be those in use."""
    remaining = dict(restored)
    for prefix, parameter in _quantised_parameters(modules):
        keys = [key for key in given if key.startswith(prefix)]
        if any(key in remaining for key in keys):
            present = getattr(parameter, QUANT_STATE)
            parts = {key.removeprefix(prefix): remaining.pop(key, given[key]) for key in keys}
            # The layer holds the same object as its weight does.
            vars(present).update(vars(present.from_dict(parts, device=parameter.device)))
    for key, value in remaining.items():
        own = given.get(key)
        if isinstance(own, torch.Tensor) and _is_like(own, value) and not own.is_meta:
            own.detach().copy_(value)


def _quantised_parameters(modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, torch.Tensor]]:
    """Give the parameters whose scales are an object that makes itself from its entries."""
    for prefix, module in modules.items():
        for name, parameter in module.named_parameters(recurse=False):
            if hasattr(getattr(parameter, QUANT_STATE, None), "from_dict"):
                yield f"{prefix}{name}.", parameter


def _is_like(tensor: torch.Tensor, other: object) -> bool:
    if not isinstance(other, torch.Tensor):
        return False
    return (tensor.shape, tensor.dtype) == (other.shape, other.dtype)


def is_same(some: object, other: object) -> bool:
    """Compare two entries of a `state_dict`, and their tensors bit for bit."""
    parts, other_parts = tree_leaves(some), tree_leaves(other)
    return len(parts) == len(other_parts) and all(map(_is_same_part, parts, other_parts))


def _is_same_part(some: Any, other: Any) -> bool:
    if isinstance(some, torch.Tensor):
        return _is_like(some, other) and torch.equal(_bytes(some), _bytes(other))
    return bool(np.array_equal(some, other))


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return local_part(tensor).detach().cpu().contiguous().view(-1).view(torch.uint8)
