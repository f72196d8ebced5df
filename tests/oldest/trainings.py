"""Trainings that one environment begins and another resumes: `trainings.py begin|resume FOLDER`.

Each side leaves its state at the hand-over in `saved` or `restored`, and its next losses in a file.
"""

import json
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import relume
from relume_torch import Gradients
from torch_support import GLOO_AVERAGES, launch

STEPS = 5
"""Before the hand-over, and again after it. It falls inside a window of accumulation."""
DATA = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)

SCHEDULES = {
    "sequential": lambda kinds, optimizer: kinds.SequentialLR(
        optimizer, [kinds.LinearLR(optimizer), kinds.CosineAnnealingLR(optimizer, 9)], [3]
    ),
    "one_cycle": lambda kinds, optimizer: kinds.OneCycleLR(optimizer, 0.1, total_steps=20),
    "restarts": lambda kinds, optimizer: kinds.CosineAnnealingWarmRestarts(optimizer, 3),
    "function": lambda kinds, optimizer: kinds.LambdaLR(optimizer, lambda step: 0.9**step),
}


def torch_training(seed, optimizer="AdamW", schedule="sequential", sharded=False):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 1))
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = getattr(torch.optim, optimizer)(model.parameters(), lr=0.01)
    scheduler = SCHEDULES[schedule](torch.optim.lr_scheduler, optimizer)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=not sharded)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}

    def step(state, number):
        if sharded:
            model.set_requires_gradient_sync(number % 2 == 1)
        loss = model(torch.tensor(DATA)).square().mean()
        scaler.scale(loss).backward()
        if number % 2:
            if sharded and not GLOO_AVERAGES:
                for parameter in model.parameters():
                    parameter.grad /= 2
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()
        return loss.item()

    return state | {"pending": Gradients(model), "rng": relume.RNG()}, step


def nnx_training(seed):
    import optax
    from flax import nnx

    rngs = nnx.Rngs(seed)
    model = nnx.Sequential(
        nnx.Linear(4, 6, use_bias=False, rngs=rngs),
        nnx.relu,
        nnx.BatchNorm(6, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
        nnx.MultiHeadAttention(2, 6, decode=False, rngs=rngs),
        nnx.LayerNorm(6, rngs=rngs),
    )
    rule = optax.MultiSteps(optax.adamw(optax.cosine_decay_schedule(0.01, 9)), 2)

    @nnx.jit
    def update(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: (model(DATA)[:, 0] ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    def step(state, number):
        return float(update(state["model"], state["optimizer"]))

    optimizer = nnx.Optimizer(model, rule, wrt=nnx.Param)
    return {"model": model, "optimizer": optimizer, "rngs": rngs}, step


def linen_training(seed):
    import jax
    import optax
    from flax import linen
    from flax.training.train_state import TrainState

    model, key = linen.Dense(3), jax.random.key(seed)
    rule = optax.chain(optax.clip(1.0), optax.inject_hyperparams(optax.adam)(0.01), optax.ema(0.5))

    @jax.jit
    def update(train, key):
        key, noise = jax.random.split(key)
        data = DATA + jax.random.normal(noise, DATA.shape)
        loss, grads = jax.value_and_grad(lambda p: (model.apply(p, data) ** 2).mean())(train.params)
        return train.apply_gradients(grads=grads), key, loss

    def step(state, number):
        state["train"], state["key"], loss = update(state["train"], state["key"])
        return float(loss)

    train = TrainState.create(apply_fn=None, params=model.init(key, DATA), tx=rule)
    return {"train": train, "key": key}, step


# Each has the format in which it is handed over.
TRAININGS = {
    "adamw": (torch_training, "relume"),
    "sgd": (partial(torch_training, optimizer="SGD", schedule="one_cycle"), "relume"),
    "rmsprop": (partial(torch_training, optimizer="RMSprop", schedule="restarts"), "relume"),
    "adafactor": (partial(torch_training, optimizer="Adafactor", schedule="function"), "relume"),
    "dcp": (torch_training, "dcp"),
    "fsdp2": (partial(torch_training, sharded=True), "relume"),
    "nnx": (nnx_training, "relume"),
    "linen": (linen_training, "relume"),
    "orbax": (linen_training, "orbax"),
}


def take_part(side, folder, name):
    build, format = TRAININGS[name]
    with warnings.catch_warnings(action="error", category=relume.InexactWarning):
        if side == "begin":
            state, step = build(seed=1)
            for number in range(STEPS):
                step(state, number)
            relume.save(folder / "saved", state, format=format)
        else:
            state, step = build(seed=2)
            state = relume.restore(folder / "saved", state)
            relume.save(folder / "restored", state, format=format)
    return [step(state, number) for number in range(STEPS, 2 * STEPS)]


def main(side, root):
    for name in TRAININGS:
        arguments = side, root / name, name
        losses = launch(2, take_part, *arguments)[0] if name == "fsdp2" else take_part(*arguments)
        (root / name / f"{side}.json").write_text(json.dumps(losses))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
