"""Train a Flax NNX model with dropout and gradient accumulation, and resume it exactly.

python examples/nnx_training.py runs/nnx --steps 6     # stops in the middle of a window of 4
python examples/nnx_training.py runs/nnx               # goes on as if it had never stopped
"""

import argparse

import jax
import numpy as np
import optax
from flax import nnx

import relume


@nnx.jit
def train_step(model: nnx.Module, optimizer: nnx.Optimizer, inputs: jax.Array) -> jax.Array:
    def loss_of(model: nnx.Module) -> jax.Array:
        return optax.l2_loss(model(inputs)[:, 0], inputs.sum(1)).mean()

    loss, grads = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, grads)
    return loss


def main(folder: str, steps: int) -> None:
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(8, 32, rngs=rngs),
        nnx.BatchNorm(32, rngs=rngs),
        nnx.relu,
        nnx.Dropout(0.2, rngs=rngs),
        nnx.Linear(32, 1, rngs=rngs),
    )
    tx = optax.MultiSteps(optax.adamw(optax.cosine_decay_schedule(0.05, 100)), every_k_schedule=4)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    data = np.random.default_rng(1)
    state = {"model": model, "optimizer": optimizer, "data": data}
    with relume.Run(folder, keep_last=2) as run:
        start, state = run.resume(state)  # All three are filled in place.
        for step in range(start + 1, steps + 1):
            loss = train_step(model, optimizer, data.normal(size=(16, 8)).astype(np.float32))
            run.save(step, state)
            print(f"step {step}: loss {loss:.6f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=16)
    main(**vars(parser.parse_args()))
