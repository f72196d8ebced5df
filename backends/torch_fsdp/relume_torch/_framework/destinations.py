"""The device on which a tensor gets its values, which on the meta device is not its own."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from itertools import chain
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from relume_torch._private import fsdp2

_HOST = torch.device("cpu")


@dataclass(eq=False)
class Destination:
    """Where a meta tensor goes. `device_of` knows of it for as long as this object is held.

    A weak reference to the tensor would not do, since torch could then not convert it.
    """

    tensor: torch.Tensor
    device: torch.device

    def __post_init__(self) -> None:
        _DESTINATIONS[id(self.tensor)] = self


_DESTINATIONS: WeakValueDictionary[int, Destination] = WeakValueDictionary()


def real_device(device: torch.device) -> torch.device:
    """Give the device for values about which nothing else is known."""
    if device.type == "meta":
        device = torch.get_default_device()
    return _HOST if device.type == "meta" else device


def device_of(tensor: Any) -> torch.device:
    device: torch.device = tensor.device
    if device.type != "meta":
        return device
    if destination := _DESTINATIONS.get(id(tensor)):
        return destination.device
    mesh = getattr(tensor, "device_mesh", None)
    return real_device(device) if mesh is None else torch.device(mesh.device_type)


def destinations_in(model: nn.Module) -> list[Destination]:
    """Place a sharded model's meta tensors as `fully_shard` places real ones.

    That is on the mesh's device, buffers too, but for the parameters that it offloads to the host.
    """
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    if kind is None or not torch.distributed.is_initialized():
        return []
    sharded = next((own for own in model.parameters() if isinstance(own, kind)), None)
    if sharded is None:
        return []
    device = torch.device(sharded.device_mesh.device_type)
    offloaded = {id(parameter) for parameter in fsdp2.offloaded_parameters(model)}
    return [
        Destination(tensor, _HOST if id(tensor) in offloaded else device)
        for tensor in chain(model.parameters(), model.buffers())
        if tensor.is_meta and (id(tensor) in offloaded or not isinstance(tensor, kind))
    ]
