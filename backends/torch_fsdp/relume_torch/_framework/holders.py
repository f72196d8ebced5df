"""Recognises what stands for an optimizer or a scheduler by holding one, subclass or not."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from relume_torch._framework.attributes import attributes_of, held_by

_MAX_LAYERS = 5
"""It also ends the search among objects that hold each other."""


def is_optimizer(value: object, layers: int = _MAX_LAYERS) -> bool:
    if isinstance(value, Optimizer):
        return True
    if not layers or not _steps(value):
        return False
    has_groups = hasattr(value, "param_groups")
    # What has a model and no groups is a trainer, whose state is more than an optimizer's.
    if not has_groups and (holds_model(value) or not hasattr(value, "zero_grad")):
        return False
    return any(is_optimizer(part, layers - 1) for part in held_by(value))


def is_scheduler(value: object, layers: int = _MAX_LAYERS) -> bool:
    """Whatever else steps, and holds an optimizer or a scheduler but no model, is a scheduler."""
    if isinstance(value, LRScheduler):
        return True
    if not layers or not _steps(value) or holds_model(value) or is_optimizer(value):
        return False
    return any(is_optimizer(part) or is_scheduler(part, layers - 1) for part in held_by(value))


def optimizers_in(value: object) -> list[Any]:
    return _held(value, is_optimizer)


def schedulers_in(value: object) -> list[Any]:
    return _held(value, is_scheduler)


def all_optimizers(value: object) -> list[Any]:
    """Give an object, the optimizers in it, those in them, and so on."""
    found = [value]
    for holder in found:
        found += [new for new in optimizers_in(holder) if not any(new is old for old in found)]
    return found


def unwrap_optimizer(value: object) -> list[Any]:
    """Give the wrappers that only pass an optimizer through, from the outside in, and then it."""
    layers = [value]
    while len(layers) < _MAX_LAYERS and len(inner := optimizers_in(layers[-1])) == 1:
        if not _passes_through(layers[-1], inner[0]) or any(inner[0] is old for old in layers):
            break
        layers.append(inner[0])
    return layers


def _passes_through(outer: object, inner: object) -> bool:
    """Say whether a wrapper has no groups, slots or defaults of its own."""
    own = attributes_of(outer)
    if any(part is inner for part in own.values()):
        names = own.keys() & {"param_groups", "state", "defaults"}
        return all(own[name] is getattr(inner, name, None) for name in names)
    return False


def _steps(value: object) -> bool:
    is_record = dataclasses.is_dataclass(value) and not hasattr(value, "state_dict")
    if is_record or isinstance(value, nn.Module | type | dict | list | tuple):
        return False
    return callable(getattr(type(value), "step", None)) or (
        hasattr(type(value), "__getattr__") and any(map(_is_torch_stepper, held_by(value)))
    )


def _is_torch_stepper(value: object) -> bool:
    return isinstance(value, Optimizer | LRScheduler)


def holds_model(value: object) -> bool:
    return any(isinstance(part, nn.Module) for part in held_by(value))


def _held(value: object, is_wanted: Callable[[object], bool]) -> list[Any]:
    found = {id(part): part for part in held_by(value) if part is not value and is_wanted(part)}
    return list(found.values())
