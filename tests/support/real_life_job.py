"""A JAX training job with the loop of the manual, which the tests start as a process."""

import argparse
import sys

import jax
import jax.numpy as jnp
import optax

import relume

OPTIMIZER = optax.adamw(1e-2)


def initial_state():
    key = jax.random.PRNGKey(0)
    params = {"hidden": jax.random.normal(key, (4, 8)), "out": jnp.full(8, 0.1)}
    return {"params": params, "opt_state": OPTIMIZER.init(params), "key": key}


@jax.jit
def train_step(state, scale):
    key, for_data, for_dropout = jax.random.split(state["key"], 3)
    batch = jax.random.normal(for_data, (16, 4)) * scale
    kept = jax.random.bernoulli(for_dropout, 0.9, (16, 8))

    def loss_of(params):
        guess = (jnp.tanh(batch @ params["hidden"]) * kept) @ params["out"]
        return jnp.mean((guess - batch.sum(axis=1)) ** 2)

    loss, gradients = jax.value_and_grad(loss_of)(state["params"])
    updates, opt_state = OPTIMIZER.update(gradients, state["opt_state"], state["params"])
    params = optax.apply_updates(state["params"], updates)
    return {"params": params, "opt_state": opt_state, "key": key}, loss


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("total", type=int)
    parser.add_argument("--bad-batch", type=int)
    parser.add_argument("--pause", type=int, help="After this step, print and wait for a line.")
    options = parser.parse_args()
    with relume.Run(options.folder, keep_last=3, every=5) as run:
        start, state = run.resume(initial_state())
        print("resumed", start, flush=True)
        for step in range(start, options.total):
            state, loss = train_step(state, jnp.inf if step == options.bad_batch else 1.0)
            if run.due(step + 1):
                run.save(step + 1, state, metrics={"loss": loss})
            if run.stop_requested():
                break
            if step + 1 == options.pause:
                print("paused", flush=True)
                sys.stdin.readline()


if __name__ == "__main__":
    main()
