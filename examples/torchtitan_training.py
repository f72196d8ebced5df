"""torchtitan's own containers and loader in a run, around a small sharded model.

    torchrun --nproc-per-node=2 --master-addr=127.0.0.1 examples/torchtitan_training.py FOLDER

It goes on from the newest step in FOLDER/checkpoint, whether torchtitan or relume wrote it.
torchrun's own store listens on every interface, whatever the address, so use a network you trust.
"""

import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.dataloader import ParallelAwareDataloader
from torchtitan.components.optimizer import (
    LRSchedulersContainer,
    OptimizersContainer,
    ParamGroupConfig,
)

import relume
from relume_integrations.torchtitan import from_dcp

STEPS = 8


class Batches(torch.utils.data.IterableDataset):
    """An endless stream that knows its position."""

    def __init__(self, rank):
        self.rank, self.given = rank, 0

    def __iter__(self):
        while True:
            self.given += 1
            yield torch.arange(4.0).add(self.given + 100 * self.rank).sin()

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


class Trainer(SimpleNamespace):
    """Stands for torchtitan's Trainer, whose state is its step."""

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def checkpointer(folder, seed=0):
    """Give torchtitan's checkpointer, with two stages of one model as in a looped pipeline."""
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(seed)
    mesh = init_device_mesh("cpu", (size,))
    parts = [nn.Sequential(), nn.Sequential()]
    for number, part in enumerate(parts):
        part.add_module(f"layer{number}", nn.Linear(4, 4))
        fully_shard(part, mesh=mesh)
    groups = [
        ParamGroupConfig(pattern=pattern, optimizer_name="AdamW", optimizer_kwargs={"lr": rate})
        for pattern, rate in [("bias", 0.1), (".*", 0.01)]
    ]
    optimizers = OptimizersContainer.Config(param_groups=groups).build(model_parts=parts)
    schedule = LRSchedulersContainer.Config(warmup_steps=3)
    return CheckpointManager.Config(enable=True, interval=2, keep_latest_k=0).build(
        dataloader=ParallelAwareDataloader(Batches(rank), rank, size, batch_size=2),
        model_parts=parts,
        optimizers=optimizers,
        lr_schedulers=schedule.build(optimizers=optimizers, training_steps=STEPS),
        states={"train_state": Trainer(step=0)},
        sd_adapter=None,
        base_folder=str(folder),
    )


def steps(states):
    trainer, batches = states["train_state"], iter(states["dataloader"])
    while trainer.step < STEPS:
        states["optimizer"].zero_grad()
        nn.Sequential(*states["model"].model)(next(batches)).square().mean().backward()
        states["optimizer"].step()
        states["lr_scheduler"].step()
        trainer.step += 1
        yield trainer.step


def train(folder):
    theirs = checkpointer(folder)
    with relume.Run(theirs.folder, every=2, keep_last=2) as run:
        run.resume(theirs.states, sources=from_dcp)
        for step in steps(theirs.states):
            if run.due(step):
                run.save(step, theirs.states)
            if run.stop_requested():
                break
    return theirs.states


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(sys.argv[1])
    dist.destroy_process_group()
