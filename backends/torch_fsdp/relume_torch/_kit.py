"""What the conformance suite tests this backend with."""

import math
import os
import socket
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
import torch
import torch._dynamo  # Optimizers import it on first use, which each forked process would repeat.
import torch.distributed as dist
import torch.distributed.checkpoint  # So does a save in the format "dcp".
from numpy.typing import NDArray
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from relume_torch import Gradients
from relume_torch._private.stores import LIBUV_TAKES_A_SOCKET

_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 "
    "complex128 bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
)
_AS_NUMPY = {
    getattr(torch, name): np.dtype(getattr(ml_dtypes, name, name)) for name in _NAMES.split()
}


def _tensor(values: NDArray[Any]) -> torch.Tensor:
    dtype = getattr(torch, values.dtype.name)
    if not values.size:
        return torch.empty(values.shape, dtype=dtype)
    return torch.frombuffer(bytearray(values.tobytes()), dtype=dtype).reshape(values.shape)


def _training(model: Any, kind: Any, **options: Any) -> dict[str, Any]:
    adam = kind([p for p in model.parameters() if p.requires_grad], **options)
    scheduler = torch.optim.lr_scheduler.StepLR(adam, step_size=2, gamma=0.5)
    return {"adam": adam, "scheduler": scheduler, "gradients": Gradients(model)}


class TorchKit:
    """Makes and reads torch's objects without the backend's help. It owns the list of devices."""

    dtypes = tuple(_AS_NUMPY.values())

    def __init__(self) -> None:
        torch.set_num_threads(1)
        self._devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
        self.places = len(self._devices)

    def array(self, values: NDArray[Any], place: int) -> torch.Tensor:
        if values.ndim > 1 and not values.flags.c_contiguous:
            return self.array(values.T.copy(), place).permute(*reversed(range(values.ndim)))
        return _tensor(values).to(self._devices[place])

    def values(self, array: torch.Tensor) -> NDArray[Any]:
        dense = torch.empty(array.numel(), dtype=array.dtype)
        dense.view(array.shape).copy_(array.detach())
        data = dense.view(torch.uint8).numpy().tobytes() if array.numel() else b""
        return np.frombuffer(data, _AS_NUMPY[array.dtype]).reshape(array.shape)

    def place(self, array: torch.Tensor) -> object:
        return array.device, getattr(array, "placements", None)

    def objects(self, seed: int) -> list[Any]:
        sparse = (torch.eye(3)[seed % 3] * (seed + 0.5)).to_sparse()
        return [torch.Generator().manual_seed(seed), sparse]

    def observe(self, value: Any) -> object:
        is_generator = isinstance(value, torch.Generator)
        return self.values(torch.rand(3, generator=value) if is_generator else value.to_dense())

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def model(self, weights: Mapping[str, NDArray[Any]], frozen: Collection[str]) -> Any:
        model = torch.nn.Module()
        shared: dict[int, torch.nn.Parameter] = {}
        for name, values in weights.items():
            parameter = torch.nn.Parameter(_tensor(values), requires_grad=name not in frozen)
            model.register_parameter(name, shared.setdefault(id(values), parameter))
        return model

    def weights(self, model: Any) -> dict[str, NDArray[Any]]:
        named = model.named_parameters(remove_duplicate=False)
        return {name: self.values(parameter) for name, parameter in named}

    def optimizer(self, model: Any) -> dict[str, Any]:
        return _training(model, torch.optim.AdamW, lr=0.05)

    def other_optimizers(self, model: Any) -> list[dict[str, Any]]:
        other_options = _training(model, torch.optim.AdamW, betas=(0.5, 0.6), maximize=True)
        return [other_options, _training(model, torch.optim.RAdam, lr=0.05)]

    def structures(self, seed: int) -> list[Any]:
        torch.manual_seed(seed)
        blocks = [nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) for _ in range(11)]
        model = nn.Sequential(*blocks)
        model(torch.randn(4, 2))
        blocks[seed].requires_grad_(False)
        return [model, torch.optim.swa_utils.AveragedModel(model)]

    def step(self, model: Any, optimizer: dict[str, Any], batch: NDArray[Any]) -> tuple[Any, Any]:
        hidden = _tensor(batch)
        for _, parameter in sorted(model.named_parameters()):
            hidden = torch.nn.functional.dropout(torch.tanh(hidden @ parameter), 0.25)
        torch.autograd.backward(hidden.square().mean())
        optimizer["gradients"].microbatches += 1
        if optimizer["gradients"].microbatches == 2:
            optimizer["adam"].step()
            optimizer["adam"].zero_grad()
            optimizer["scheduler"].step()
            optimizer["gradients"].microbatches = 0
        return model, optimizer

    @cached_property
    def _mesh(self) -> DeviceMesh:
        return init_device_mesh("cpu", (dist.get_world_size(),))

    def shard(self, values: NDArray[Any], axis: int | None) -> DTensor:
        index = [slice(None)] * values.ndim
        if axis is not None:
            start = self._start(values.shape[axis], dist.get_rank())
            index[axis] = slice(start, self._start(values.shape[axis], dist.get_rank() + 1))
        whole, placement = _tensor(values), Replicate() if axis is None else Shard(axis)
        local = _tensor(values[tuple(index)])
        return DTensor.from_local(
            local, self._mesh, [placement], shape=whole.shape, stride=whole.stride()
        )

    def shards(self, array: DTensor) -> list[tuple[list[int], NDArray[Any]]]:
        offset = [0] * array.ndim
        (placement,) = array.placements
        if isinstance(placement, Shard):
            offset[placement.dim] = self._start(array.shape[placement.dim], dist.get_rank())
        return [(offset, self.values(array.to_local()))]

    def _start(self, side: int, rank: int) -> int:
        """Give where a rank's shard begins, as `torch.chunk` divides an axis."""
        return min(side, math.ceil(side / dist.get_world_size()) * rank)

    def abstract(self, array: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(array, device="meta")

    def draw(self) -> NDArray[Any]:
        return self.values(torch.rand(3))


class TorchGroupKit:
    """Joins this process to a gloo job on the loopback interface."""

    def join(self, rank: int, size: int, ports: Sequence[int]) -> None:
        names = [name for _, name in socket.if_nameindex()]
        os.environ["GLOO_SOCKET_IFNAME"] = next(name for name in names if name.startswith("lo"))
        # Left to itself, the store would listen on every interface.
        listener = None if rank else socket.create_server(("127.0.0.1", ports[0])).detach()
        store = dist.TCPStore(  # type: ignore[attr-defined]
            host_name="127.0.0.1",
            port=ports[0],
            world_size=size,
            is_master=rank == 0,
            timeout=timedelta(seconds=120),
            master_listen_fd=listener,
            use_libuv=LIBUV_TAKES_A_SOCKET,
        )
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)

    def total(self, number: int) -> int:
        tensor = torch.tensor(number)
        dist.all_reduce(tensor)
        return int(tensor)
