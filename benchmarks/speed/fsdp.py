"""The large state on two ranks: under FSDP2 against DCP, and what comparing replicas costs."""

import json
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path

import states
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from timing import Timings, emptied, evict, sync
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate

import relume


def measure(folder: Path, rounds: int, device: str) -> Timings:
    return _launch(_sharded, folder, rounds)


def replicas(folder: Path, rounds: int, device: str) -> Timings:
    return _launch(_replicated, folder, rounds)


def _launch(work: Callable[[Path, int], Timings], folder: Path, rounds: int) -> Timings:
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    torch.multiprocessing.spawn(_rank, (port, work, folder, rounds), nprocs=2)
    timings = Timings()
    timings.seconds.update(json.loads(store.get("seconds")))
    timings.show()
    return timings


def _rank(rank: int, port: int, work: Callable, folder: Path, rounds: int) -> None:
    torch.set_num_threads(1)
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    timings = work(folder, rounds)
    if rank == 0:
        store.set("seconds", json.dumps(timings.seconds))
    dist.destroy_process_group()


def _time_together(
    timings: Timings, work: str, name: str, folder: Path, action: Callable, prepare: Callable
) -> None:
    if dist.get_rank() == 0:
        prepare(folder)
    dist.barrier()
    timings.time(work, name, lambda: (action(folder / "state"), sync(folder), dist.barrier()))


def _replicated(folder: Path, rounds: int) -> Timings:
    """Plain tensors are compared in full, as under DDP. As DTensors, the same ones need not be."""
    mesh, timings = init_device_mesh("cpu", (2,)), Timings()
    plain = {name: torch.from_numpy(values) for name, values in states.large().items()}
    vouched = {name: DTensor.from_local(own, mesh, [Replicate()]) for name, own in plain.items()}
    for _ in range(rounds):
        for name, state in {"relume": plain, "with no comparison": vouched}.items():
            save = partial(relume.save, state=state)
            _time_together(
                timings, "Replicas on 2 ranks, durable save", name, folder, save, emptied
            )
    return timings


def _sharded(folder: Path, rounds: int) -> Timings:
    model = torch.nn.ParameterDict(
        {name: torch.rand(shape) for name, shape in states.GPT2_SHAPES.items()}
    )
    model = torch.nn.Sequential(model)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    optimizer.zero_grad()
    state = {"model": model, "optimizer": optimizer}

    def shards() -> list[torch.Tensor]:
        slots = [
            (p, optimizer.state[p]["exp_avg"], optimizer.state[p]["exp_avg_sq"])
            for p in model.parameters()
        ]
        return [tensor.detach().to_local() for group in slots for tensor in group]

    def dcp_state() -> dict[str, object]:
        return dict(zip(state, get_state_dict(model, optimizer), strict=True))

    def dcp_restore(path: Path) -> None:
        dcp.load(loaded := dcp_state(), checkpoint_id=path)
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )

    contenders = {
        "relume": (lambda path: relume.save(path, state), lambda path: relume.restore(path, state)),
        "DCP": (lambda path: dcp.save(dcp_state(), checkpoint_id=path), dcp_restore),
    }
    expected, timings = [shard.clone() for shard in shards()], Timings()

    for _ in range(rounds):
        for name, (save, restore) in contenders.items():
            _time_together(timings, "FSDP2 on 2 ranks, durable save", name, folder, save, emptied)
            for shard in shards():
                shard.fill_(-1)
            _time_together(timings, "FSDP2 on 2 ranks, cold restore", name, folder, restore, evict)
            if not all(map(torch.equal, shards(), expected)):
                raise SystemExit(f"{name} restored wrong values")
    return timings
