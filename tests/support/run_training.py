"""Training programs that the tests of Run start as processes."""

import multiprocessing
import os
import random
import signal
import sys
import time
from datetime import timedelta

import numpy as np

import relume


def initial_state():
    return {
        "weights": np.zeros((300, 300)),
        "momentum": np.zeros((300, 300)),
        "data": np.random.default_rng(1),
        "dropout": np.random.RandomState(2),
        "losses": [],
    }


def train_step(state):
    weights, momentum = state["weights"], state["momentum"]
    batch = state["data"].normal(size=300) * (state["dropout"].random(300) > 0.1)
    error = (weights * batch).sum(axis=1) - batch[::-1]
    momentum *= 0.9
    momentum += np.outer(error, batch)
    weights -= 1e-4 * momentum
    state["losses"].append(float(np.square(error).mean()))


def train(folder, total, before_step=lambda step: None):
    with relume.Run(folder, keep_last=2, keep_best=("loss", "min", 1)) as run:
        start, state = run.resume(initial_state())
        for step in range(start, total):
            before_step(step)
            train_step(state)
            run.save(step + 1, state, metrics={"loss": state["losses"][-1]})


def train_and_kill(folder, times):
    """Print the step that each process began at. Forking spares them the time of imports."""
    context, chance = multiprocessing.get_context("fork"), random.Random(0)
    relume.backends()
    for _ in range(int(times)):
        steps, sender = context.Pipe(duplex=False)
        process = context.Process(target=train, args=(folder, 10**6, sender.send))
        process.start()
        sender.close()
        try:
            print(min(steps.recv() for _ in range(chance.randint(1, 4))))
            time.sleep(chance.uniform(0, 0.02))
        finally:
            process.kill()
            process.join()
        assert process.exitcode == -signal.SIGKILL


def train_with_collectives(folder, rank):
    """One of two ranks. The second is preempted in step 12."""
    import torch
    import torch.distributed as dist

    rank = int(rank)
    store = f"file://{folder}.store"
    dist.init_process_group("gloo", store, timedelta(seconds=200), world_size=2, rank=rank)
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer, "rank": relume.PerRank(rank)}
    with relume.Run(folder, keep_last=1, keep_best=("loss", "max", 1), timeout=200) as run:
        for step in range(run.resume(state)[0], 100):
            optimizer.zero_grad()
            loss = model(torch.full((1, 64), rank + 1.0)).square().mean()
            loss.backward()
            optimizer.step()
            run.save(step + 1, state, metrics={"loss": loss})
            if step == 5:
                relume.save(f"{folder}.export", {"model": model})
            if (step, rank) == (11, 1):
                os.kill(os.getpid(), signal.SIGTERM)
            if run.stop_requested():
                break
    weight = model.module.weight.detach().clone()
    model.module.reset_parameters()
    state["rank"].value = None
    start, state = relume.Run(folder, timeout=200).resume(state)
    print(step + 1, start, state["rank"].value, torch.equal(model.module.weight, weight))
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
