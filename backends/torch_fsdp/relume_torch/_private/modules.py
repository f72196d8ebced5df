"""The private attributes of modules, and of the classes that wrap them."""

from collections.abc import Container, Mapping
from functools import cache
from itertools import chain, filterfalse
from typing import Any, NamedTuple

import torch
from msgspec import Struct
from torch import nn

from relume_torch._private.fsdp2 import is_fsdp_hook


class Wrapper(NamedTuple):
    """A class that wraps a model, and the attribute that holds the model."""

    module: str
    name: str
    attribute: str


WRAPPERS = (
    Wrapper("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    Wrapper("torch.nn.parallel", "DistributedDataParallel", "module"),
    Wrapper("torch.nn.parallel", "DataParallel", "module"),
    Wrapper("torch.distributed.fsdp", "FullyShardedDataParallel", "_fsdp_wrapped_module"),
    Wrapper(
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
)

EXTRA_STATE = "_extra_state"


# These override loading only to upgrade the files of early releases.
_UPGRADING = (
    nn.BatchNorm1d._load_from_state_dict,
    nn.InstanceNorm1d._load_from_state_dict,
)


class ModuleParts(Struct):
    """A module's own registries, and not copies of them. An entry may be None."""

    parameters: Mapping[str, Any]
    buffers: Mapping[str, Any]
    non_persistent: Container[str]
    children: Mapping[str, Any]


def module_parts(module: nn.Module) -> ModuleParts:
    return ModuleParts(
        module._parameters, module._buffers, module._non_persistent_buffers_set, module._modules
    )


REGISTRIES = frozenset(vars(nn.Module()))


def own_attributes(module: nn.Module) -> list[tuple[str, object]]:
    """Give a module's attributes, apart from torch's registries and what torch itself derives."""
    attributes = vars(module)
    names = attributes.keys() - REGISTRIES
    # Pruning and the older norms compute a weight anew before each forward pass.
    for hook in module._forward_pre_hooks.values():
        names -= {getattr(hook, "name", None), getattr(hook, "_tensor_name", None)}
    return [(name, attributes[name]) for name in sorted(names)]


def holds_only(module: nn.Module, kinds: frozenset[type]) -> bool:
    """Say whether all that a module keeps out of its `state_dict` is of these very types."""
    attributes = module.__dict__
    own = map(attributes.__getitem__, filterfalse(REGISTRIES.__contains__, attributes))
    has_hooks = module._forward_pre_hooks or module._forward_hooks or module._backward_hooks
    if has_hooks or module._non_persistent_buffers_set:
        return False
    return kinds.issuperset(map(type, chain(own, module._parameters.values())))


def hooks_of(module: nn.Module) -> list[object]:
    registries = module._forward_pre_hooks, module._forward_hooks, module._backward_hooks
    return [hook for hooks in registries for hook in hooks.values()]


def gradient_hooks(prefixes: Mapping[nn.Module, str]) -> list[tuple[str, list[object]]]:
    """Give the hooks of each parameter that has any, by its name."""
    return [
        (prefix + name, [*(before or {}).values(), *(after or {}).values()])
        for module, prefix in prefixes.items()
        if module._parameters
        for name, tensor in module._parameters.items()
        if type(tensor) is nn.Parameter
        for before, after in [(tensor._backward_hooks, tensor._post_accumulate_grad_hooks)]
        if before or after
    ]


def tensors_with_attributes(prefixes: Mapping[nn.Module, str]) -> list[tuple[str, torch.Tensor]]:
    """Give by name the parameters and buffers of modules that have attributes of their own."""
    return [
        (prefix + name, tensor)
        for module, prefix in prefixes.items()
        for tensors in (module._parameters, module._buffers)
        if tensors
        for name, tensor in tensors.items()
        if tensor is not None and tensor.__dict__
    ]


def version_of(module: nn.Module) -> int:
    return module._version


def metadata_of(state: object) -> dict[str, dict[str, Any]]:
    """Give what a `state_dict` says of each module, by its path. Loading code sees any change."""
    return getattr(state, "_metadata", None) or {}


def customises_saving(module: nn.Module) -> bool:
    """Say whether a hook or an override may make `state_dict` differ from the module's tensors."""
    kind: type = type(module)
    return (
        _has_user_hooks(module._state_dict_hooks, module._state_dict_pre_hooks)
        or _overrides_saving(kind)
        or "state_dict" in module.__dict__
    )


def customises_loading(module: nn.Module) -> bool:
    """Say whether a hook or an override may make `load_state_dict` do more than copy."""
    kind: type = type(module)
    hooked = _has_user_hooks(module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks)
    return hooked or _overrides_loading(kind)


def has_hooks_or_overrides(module: nn.Module) -> bool:
    """It is quicker than the two above, and counts FSDP2's hooks too."""
    kind: type = type(module)
    return bool(
        module._state_dict_hooks
        or module._state_dict_pre_hooks
        or module._load_state_dict_pre_hooks
        or module._load_state_dict_post_hooks
        or "state_dict" in module.__dict__
        or _overrides_saving(kind)
        or _overrides_loading(kind)
    )


def _has_user_hooks(some: Mapping[int, Any], others: Mapping[int, Any]) -> bool:
    if not some and not others:
        return False
    return any(not is_fsdp_hook(hook) for hook in [*some.values(), *others.values()])


@cache
def _overrides_saving(kind: Any) -> bool:
    return not issubclass(kind, torch.jit.ScriptModule) and (
        kind.state_dict is not nn.Module.state_dict
        or kind._save_to_state_dict is not nn.Module._save_to_state_dict
    )


@cache
def _overrides_loading(kind: Any) -> bool:
    return not issubclass(kind, torch.jit.ScriptModule) and (
        kind.load_state_dict is not nn.Module.load_state_dict
        or kind._load_from_state_dict not in (nn.Module._load_from_state_dict, *_UPGRADING)
    )
