"""The large state under FSDP2 on two ranks, against DCP."""

import json
import socket
from pathlib import Path

import states
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from timing import Timings, emptied, evict, sync
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import relume


def measure(folder: Path, rounds: int, device: str) -> Timings:
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    torch.multiprocessing.spawn(_rank, (port, folder, rounds), nprocs=2)
    timings = Timings()
    timings.seconds.update(json.loads(store.get("seconds")))
    timings.show()
    return timings


def _rank(rank: int, port: int, folder: Path, rounds: int) -> None:
    torch.set_num_threads(1)
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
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

    def timed(work: str, name: str, action, prepare) -> None:
        if rank == 0:
            prepare(folder)
        dist.barrier()
        timings.time(
            f"FSDP2 on 2 ranks, {work}",
            name,
            lambda: (action(folder / "state"), sync(folder), dist.barrier()),
        )

    for _ in range(rounds):
        for name, (save, restore) in contenders.items():
            timed("durable save", name, save, emptied)
            for shard in shards():
                shard.fill_(-1)
            timed("cold restore", name, restore, evict)
            if not all(map(torch.equal, shards(), expected)):
                raise SystemExit(f"{name} restored wrong values")
    if rank == 0:
        store.set("seconds", json.dumps(timings.seconds))
    dist.destroy_process_group()
