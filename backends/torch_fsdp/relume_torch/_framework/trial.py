"""Asks a copy of a module whether it loads other keys or shapes than its own.

Only its loading code knows, and the module itself may not change before all has been checked.
"""

import warnings
from collections import OrderedDict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from typing import Any, NamedTuple

import torch
from torch import nn

from relume_torch._framework.tensors import is_dtensor

_MAX_COPIED_ELEMENTS = 1 << 16


class Untaken(NamedTuple):
    """The keys that a module looked for in vain, and those that it had no use for."""

    missing: list[str]
    unexpected: list[str]


@contextmanager
def _listening(module: nn.Module) -> Iterator[Untaken]:
    """An override of `load_state_dict` may drop torch's result, which a hook still sees."""
    untaken = Untaken([], [])

    def note(module: nn.Module, keys: Any) -> None:
        untaken.missing.extend(keys.missing_keys)
        untaken.unexpected.extend(keys.unexpected_keys)

    with module.register_load_state_dict_post_hook(note):  # type: ignore[no-untyped-call]
        yield untaken


def load_state(module: nn.Module, state: dict[str, Any]) -> Untaken:
    with _listening(module) as untaken:
        if type(module).load_state_dict is nn.Module.load_state_dict:
            module.load_state_dict(state, strict=False)
        else:
            module.load_state_dict(state)
    return untaken


def would_load(
    module: nn.Module,
    state: dict[str, Any],
    *,
    converted: Collection[str],
    resized: Collection[str],
) -> bool:
    """Say whether a module would load a state that is unlike its own.

    `converted` are the keys of an older version, and those that it must work out from them.
    `resized` are those whose shape it must take on, and not merely pass over.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            copied, copied_state = _copies(module, state)
            untaken = load_state(copied, copied_state)
            loaded = copied.state_dict()
    except Exception:
        # The caller then offers the module's own keys and shapes, and the difference is reported.
        return False
    if not {*untaken.missing, *untaken.unexpected}.isdisjoint(converted):
        return False
    return all(key in loaded and loaded[key].shape == state[key].shape for key in resized)


def _copies(module: nn.Module, state: dict[str, Any]) -> tuple[nn.Module, dict[str, Any]]:
    """Copy both, with large parameters on the meta device."""
    memo: dict[int, Any] = {}
    for parameter in module.parameters():
        if parameter.numel() > _MAX_COPIED_ELEMENTS and not is_dtensor(parameter):
            empty = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
            memo[id(parameter)] = nn.Parameter(empty, parameter.requires_grad)
    # torch refuses to copy the result of a computation, such as a pruned weight.
    for part in module.modules():
        for held in vars(part).values():
            if isinstance(held, torch.Tensor) and not held.is_leaf:
                memo[id(held)] = held.detach().clone()
    copied = copy(state) if isinstance(state, OrderedDict) else dict(state)
    for key, value in state.items():
        is_tensor = isinstance(value, torch.Tensor)
        copied[key] = memo.get(id(value), value.detach()) if is_tensor else deepcopy(value)
    return deepcopy(module, memo), copied
