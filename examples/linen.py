"""Train a Flax linen model with dropout and gradient accumulation, and resume it exactly.

python examples/linen.py runs/linen --steps 6     # stops in the middle of a window of 4
python examples/linen.py runs/linen               # goes on as if it had never stopped
"""

import argparse

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState

import relume


class Net(nn.Module):
    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        hidden = nn.Dropout(0.2, deterministic=False)(nn.relu(nn.Dense(32)(inputs)))
        return nn.Dense(1)(hidden)[:, 0]


@jax.jit
def train_step(
    train: TrainState, key: jax.Array, inputs: jax.Array
) -> tuple[TrainState, jax.Array, jax.Array]:
    key, dropout = jax.random.split(key)

    def loss_of(params: optax.Params) -> jax.Array:
        guesses = train.apply_fn({"params": params}, inputs, rngs={"dropout": dropout})
        return optax.l2_loss(guesses, inputs.sum(1)).mean()

    loss, grads = jax.value_and_grad(loss_of)(train.params)
    return train.apply_gradients(grads=grads), key, loss


def main(folder: str, steps: int) -> None:
    model = Net()
    params = jax.jit(model.init)(jax.random.key(0), np.zeros((1, 8), np.float32))["params"]
    tx = optax.MultiSteps(optax.adamw(optax.cosine_decay_schedule(0.05, 100)), every_k_schedule=4)
    state = {
        "train": TrainState.create(apply_fn=model.apply, params=params, tx=tx),
        "key": jax.random.key(1),
        "data": np.random.default_rng(2),
    }
    with relume.Run(folder, keep_last=2) as run:
        start, state = run.resume(state)
        for step in range(start + 1, steps + 1):
            inputs = state["data"].normal(size=(16, 8)).astype(np.float32)
            state["train"], state["key"], loss = train_step(state["train"], state["key"], inputs)
            run.save(step, state)
            print(f"step {step}: loss {loss:.6f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=16)
    main(**vars(parser.parse_args()))
