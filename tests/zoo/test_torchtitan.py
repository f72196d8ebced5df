"""torchtitan's own containers, loader and checkpointer, around a small sharded model."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import relume
from killed_runs import after_kills, die, launch
from relume_integrations.torchtitan import from_dcp
from torch_support import bits

STEPS = 8


class Batches(torch.utils.data.IterableDataset):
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
    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def checkpointer(folder, seed):
    """Give torchtitan's checkpointer, with two stages of one model as in a looped pipeline."""
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.components.dataloader import ParallelAwareDataloader
    from torchtitan.components.optimizer import (
        LRSchedulersContainer,
        OptimizersContainer,
        ParamGroupConfig,
    )

    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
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


def end_of(states):
    return bits([states[name] for name in ("model", "optimizer", "lr_scheduler")])


def stock(folder, stop_at):
    theirs = checkpointer(folder, 0)
    for step in steps(theirs.states):
        if step == stop_at:
            return theirs.save(step)
    return end_of(theirs.states)


def ours(folder, kill_at):
    warnings.simplefilter("error", relume.InexactWarning)
    states = checkpointer(folder, 1).states
    with relume.Run(folder / "checkpoint") as run:
        start, _ = run.resume(states, sources=from_dcp)
        for step in steps(states):
            run.save(step, states)
            if step == kill_at:
                run.wait()
                die()
    return start, end_of(states)


@pytest.mark.parametrize("size", [1, 2])
def test_a_job_moves_over_from_dcp_and_is_killed_twice(path, size):
    unbroken = launch(size, stock, path, None)
    assert launch(size, stock, path, 2) == [True] * size
    assert after_kills(size, ours, path, [4, 5]) == [(5, end) for end in unbroken]
    assert [*relume.open(path / "checkpoint").read("model")][:2] == ["layer0.weight", "layer0.bias"]
