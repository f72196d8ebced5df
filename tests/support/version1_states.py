"""The states behind tests/version1. Each is built trained, to save, or fresh, to restore into.

Running this file writes any checkpoint that is not there yet. Those that are must never change.
"""

from collections import Counter, OrderedDict, deque
from pathlib import Path

import ml_dtypes
import numpy as np

import relume

FOLDER = Path(__file__).parents[1] / "version1"
WEIGHT = np.arange(15, dtype=np.float32).reshape(5, 3)
CONTRACT_FORMATS = ("relume", "pickle", "dcp", "orbax", "tf")


def plain():
    tied = WEIGHT.copy()
    return {
        "arrays": {
            "weight": tied,
            "tied": tied,
            "bf16": np.array([1.5, -0.0], ml_dtypes.bfloat16),
            "complex": np.array(1 - 2j),
            "empty": np.zeros((0, 2), np.int8),
        },
        "keys": {0: None, "0": b"\x00\xff", "a/b": 2**100, (1, "x"): -0.0, None: float("inf")},
        "containers": [(), OrderedDict(b=1, a=2), Counter({3: 1}), deque([1], 4), {1, 2}],
        "values": [range(1, 9, 2), 1j, np.float32(0.1), np.array(["cat", "dog"]), "\ud800é"],
    }


def adapter(trained):
    return {"base": WEIGHT.copy(), "lora": np.full(2, 3.0 * trained)}


def torch_state(trained, shard=lambda model: None):
    import torch

    from relume_torch import Gradients

    model = torch.nn.Sequential(torch.nn.Linear(3, 5))
    shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.25 * trained, betas=(0.5, 0.75))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    gradients = Gradients(model)
    if trained:
        for parameter in model.parameters():
            parameter.grad = torch.full_like(parameter, 0.5)
        optimizer.step()
        scheduler.step()
        gradients = Gradients(model, microbatches=3, weight=0.75)
        weight, values = model[0].weight.detach(), torch.tensor(WEIGHT)
        if hasattr(weight, "to_local"):
            weight, values = weight.to_local(), values.chunk(2)[torch.distributed.get_rank()]
        weight.copy_(values)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "gradients": gradients}


def jax_state(trained):
    import jax
    import optax
    from flax.training.train_state import TrainState

    params = {"kernel": jax.numpy.zeros((5, 3))}
    train = TrainState.create(apply_fn=None, params=params, tx=optax.adam(0.25, 0.5, 0.75))
    if trained:
        train = train.apply_gradients(grads={"kernel": jax.numpy.full((5, 3), 0.5)})
        train = train.replace(params={"kernel": jax.numpy.asarray(WEIGHT)})
    return {"train": train, "key": jax.random.key(7 * trained)}


def keras_state(trained):
    import keras

    layers = [keras.Input((5,)), keras.layers.Dense(3), keras.layers.Dropout(0.5, seed=7 * trained)]
    model, optimizer = keras.Sequential(layers), keras.optimizers.Adam(0.25, 0.5, 0.75)
    if trained:
        weights = model.trainable_weights
        optimizer.apply([keras.ops.full(weight.shape, 0.5) for weight in weights], weights)
        weights[0].assign(WEIGHT)
    return {"model": model, "optimizer": optimizer}


def save_on_two_ranks():
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    state = torch_state(True, lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,))))
    relume.save(FOLDER / "two-ranks", state | {"position": relume.PerRank(10 + dist.get_rank())})


def save_run(path):
    with relume.Run(path, keep_last=2, keep_best=("loss", "min", 1)) as run:
        for step, loss in {1: 3.0, 2: 1.0, 3: 2.0, 4: 2.5, 5: float("nan")}.items():
            run.save(step, {"w": WEIGHT * step}, metrics={"loss": loss}, metadata={"a": step})


def save_torch(path):
    import torch

    state = torch_state(True)
    torch.manual_seed(7)
    relume.save(path, state | {"rng": relume.RNG()})


if __name__ == "__main__":
    from torch_support import launch

    writers = {
        "torch": save_torch,
        "run": save_run,
        "two-ranks": lambda path: launch(2, save_on_two_ranks),
        "omitted": lambda path: relume.save(path, adapter(True), trainable=["lora"], omit=["base"]),
        "jax": lambda path: relume.save(path, jax_state(True), trainable=["train/params"]),
        "keras": lambda path: relume.save(path, keras_state(True)),
    } | {
        f"plain-{name}": lambda path, name=name: relume.save(
            path, plain(), format=name, metadata={"a": 1}
        )
        for name in CONTRACT_FORMATS
    }
    for name, write in writers.items():
        if not (FOLDER / name).exists():
            write(FOLDER / name)
