"""Lists the attributes of an optimizer, a scheduler or a scaler, and says which are no state."""

import inspect
import io
import logging
import re
import threading
import weakref
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from types import MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from relume_torch._framework.assignments import assigned_in_use, constructor_arguments
from relume_torch._framework.classes import is_instance, package_of
from relume_torch._private.optimizers import BOOKKEEPING

_PLUMBING = (
    ModuleType,
    Namespace,
    RemovableHandle,
    io.IOBase,
    logging.Logger,
    logging.LoggerAdapter,
    torch.Event,
    torch.Stream,
    type(threading.Lock()),
    type(threading.RLock()),
    weakref.ref,
    *weakref.ProxyTypes,
)
PLACE_IN_THE_JOB = re.compile(r"(^|_)(world_size|num_processes|num_replicas|(local|global)_rank)$")
_CONFIGURATION = {"args", "cfg", "config", "hparams"}
_SCALARS = frozenset({type(None), bool, int, float, str})


def attributes_of(value: object) -> dict[str, Any]:
    """Give an object's own attributes, from its dict and its slots."""
    found = dict(getattr(value, "__dict__", {}))
    for kind in type(value).__mro__:
        if "__slots__" in vars(kind):
            for name, slot in vars(kind).items():
                if isinstance(slot, MemberDescriptorType) and hasattr(value, name):
                    found[name] = getattr(value, name)
    return found


def state_attributes(value: object) -> dict[str, Any]:
    """Give the attributes that training may change, as far as their names tell."""
    found = attributes_of(value)
    names = {name for name in found if PLACE_IN_THE_JOB.search(name)}
    if names:
        # On its own, a `rank` may as well be that of a matrix.
        names |= {"rank", "_rank"}
    # The whole program shares its configuration, and a restore must not rewrite that.
    names |= {name for name in found if name.lstrip("_") in _CONFIGURATION}
    for kind in type(value).__mro__:
        names |= BOOKKEEPING.get(f"{package_of(kind)}:{kind.__name__}", set())
    return {name: part for name, part in found.items() if name not in names}


def is_setting(value: object, name: str, part: object) -> bool:
    """Say whether an attribute is a plain value that the object never assigns once it is built."""
    parts = part if type(part) is tuple else (part,)
    kind: type = type(value)
    return _SCALARS.issuperset(map(type, parts)) and name not in assigned_in_use(kind)


def changed_settings(value: object, saved: dict[str, Any]) -> list[str]:
    """Name the settings that differ, if the object was built with other arguments than it was.

    Those that it worked out from the arguments have to stay in step with them.
    """
    changed = [
        name
        for name, own in attributes_of(value).items()
        if name in saved
        and is_setting(value, name, own)
        and is_setting(value, name, saved[name])
        and repr(own) != repr(saved[name])
    ]
    kind: type = type(value)
    arguments = constructor_arguments(kind) if changed else ()
    return changed if any(name.lstrip("_") in arguments for name in changed) else []


def is_code(value: object) -> bool:
    if type(value) in (list, tuple):
        return bool(value) and all(map(is_code, value))  # type: ignore[call-overload]
    return inspect.isroutine(value) or isinstance(value, partial | type)


def is_plumbing(value: object) -> bool:
    """Say whether a value is code or a part of the process, so that the target keeps its own."""
    return (
        issubclass(type(value), _PLUMBING)
        or is_code(value)
        or is_instance(value, "torch.distributed", "ProcessGroup")
        or is_instance(value, "torch.distributed.device_mesh", "DeviceMesh")
    )


def held_by(value: object) -> Iterator[Any]:
    """Give what an object holds as attributes, and in the lists and dicts among those."""
    for name, part in state_attributes(value).items():
        if name == "state" and isinstance(value, torch.optim.Optimizer) and _is_slots(part):
            continue
        if isinstance(part, dict):
            yield from part.values()
        elif isinstance(part, list | tuple):
            yield from part
        else:
            yield part


def _is_slots(state: object) -> bool:
    return isinstance(state, dict) and {dict}.issuperset(map(type, state.values()))
