"""Trains with FSDP2, and resumes from the newest checkpoint on any number of ranks.

    torchrun --nproc-per-node=2 --master-addr=127.0.0.1 --master-port=29500 examples/fsdp.py runs/a

Add `--kill-at=10` to have every rank killed in the middle of a window, and then run it again.
torchrun's own store listens on every interface, whatever the address, so use a network you trust.
"""

import argparse
import os
import signal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import relume
from relume_torch import Gradients

WINDOW = 4
SAVE_EVERY = 3


def build() -> dict:
    model = nn.Sequential(nn.Linear(7, 33), nn.GELU(), nn.Dropout(0.1), nn.Linear(33, 1))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model[3], model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        "pending": Gradients(model),
        "rng": relume.RNG(),
    }


def learn(state: dict) -> None:
    pending = state["pending"]
    inputs = torch.randn(16, 7)
    loss = (state["model"](inputs) - inputs.sum(1, keepdim=True).sin()).square().mean()
    (loss / WINDOW).backward()
    pending.microbatches += 1
    if pending.microbatches == WINDOW:
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
        pending.microbatches = 0


def main(folder: str, microbatches: int, kill_at: int | None) -> None:
    torch.manual_seed(0)
    state = build()
    torch.manual_seed(1 + dist.get_rank())
    with relume.Run(folder) as run:
        # Generators are per rank. On another number of ranks, each keeps its own fresh one.
        start, state = run.resume(state, on_resize={"rng": "keep"})
        if dist.get_rank() == 0:
            print(f"starting at microbatch {start} on {dist.get_world_size()} ranks", flush=True)
        for done in range(start + 1, microbatches + 1):
            learn(state)
            if done % SAVE_EVERY == 0:
                run.save(done, state)
            if done == kill_at:
                run.wait()
                os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains with FSDP2, and resumes.")
    parser.add_argument("folder")
    parser.add_argument("--microbatches", type=int, default=18)
    parser.add_argument("--kill-at", type=int, help="send SIGKILL to itself after this microbatch")
    dist.init_process_group("gloo")
    main(**vars(parser.parse_args()))
    dist.destroy_process_group()
