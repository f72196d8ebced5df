"""Sees through compile, DDP, FSDP and activation checkpointing, by type and never by name."""

import sys
from collections.abc import Iterator
from functools import cache

from torch import nn

from relume_torch._private.modules import WRAPPERS, has_hooks_or_overrides, module_parts


def _wrapped_attribute(module: object) -> str | None:
    kind: type = type(module)
    return _wrapped_by(kind)


@cache
def _wrapped_by(kind: type) -> str | None:
    # A wrapper's module is imported before any instance of it can exist.
    for wrapper in WRAPPERS:
        wrapper_class = getattr(sys.modules.get(wrapper.module), wrapper.name, None)
        if wrapper_class is not None and issubclass(kind, wrapper_class):
            return wrapper.attribute
    return None


def is_ordinary(module: nn.Module) -> bool:
    """Say whether a module wraps no other, and saves and loads as torch's own do. Most are such."""
    kind: type = type(module)
    return _wrapped_by(kind) is None and not has_hooks_or_overrides(module)


def unwrap(module: nn.Module) -> nn.Module:
    """Give the module inside any wrappers of `torch.compile`, DDP, FSDP1 and checkpointing."""
    while attribute := _wrapped_attribute(module):
        module = getattr(module, attribute)
    return module


def wrappers_of(module: nn.Module) -> Iterator[nn.Module]:
    while attribute := _wrapped_attribute(module):
        yield module
        module = getattr(module, attribute)


def added_by(wrapper: nn.Module) -> list[str]:
    """Name the state that a wrapper has beside the module inside it, as a subclass of one may."""
    parts = module_parts(wrapper)
    held = {name: [tensor] for name, tensor in {**parts.parameters, **parts.buffers}.items()}
    for name, child in parts.children.items():
        if child is not None and name != _wrapped_attribute(wrapper):
            held[name] = _tensors_of(child)
    inner = {id(tensor) for tensor in _tensors_of(unwrap(wrapper))} if held else set()
    return [
        name
        for name, tensors in held.items()
        if name not in parts.non_persistent
        and any(tensor is not None and id(tensor) not in inner for tensor in tensors)
    ]


def _tensors_of(module: nn.Module) -> list[object]:
    return [*module.parameters(), *module.buffers()]


def named_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Give every module that is not a wrapper, under each prefix that it has without them."""
    module = unwrap(module)
    yield prefix, module
    for name, child in module_parts(module).children.items():
        if child is not None:
            yield from named_modules(child, f"{prefix}{name}.")


def plain_name(module: nn.Module | None, key: str) -> str:
    """Give a key of the module's `state_dict` without the segments that wrappers added."""
    kept = []
    for segment in key.split("."):
        # A wrapper may leave its own segment out of the key, as `checkpoint_wrapper` does.
        attribute = _wrapped_attribute(module)
        while attribute is not None and attribute != segment:
            module = getattr(module, attribute)
            attribute = _wrapped_attribute(module)
        if attribute is None:
            kept.append(segment)
        module = None if module is None else _child(module, segment)
    return ".".join(kept)


def _child(module: nn.Module, name: str) -> nn.Module | None:
    children = module_parts(module).children
    # The children of a scripted module have no `get`.
    return children[name] if name in children else None  # noqa: SIM401
