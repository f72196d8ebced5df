"""Train a sharded model on several JAX processes, kill them, and resume on any number.

for rank in 0 1; do
    python examples/jax_distributed.py runs/jax --processes 2 --rank $rank --die-after 6 &
done; wait
python examples/jax_distributed.py runs/jax     # goes on, in one process
"""

import argparse
import os
import signal
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding

import relume

TX = optax.MultiSteps(optax.adam(0.01), every_k_schedule=4)


def initial_state() -> dict[str, Any]:
    params = {"hidden": jnp.eye(16, 32), "out": jnp.full(32, 0.1, jnp.float32)}
    return {"params": params, "opt": TX.init(params), "key": jax.random.key(0)}


def train_step(state: dict[str, Any], inputs: jax.Array) -> dict[str, Any]:
    key, dropout = jax.random.split(state["key"])

    def loss_of(params: optax.Params) -> jax.Array:
        hidden = jnp.tanh(inputs @ params["hidden"])
        hidden *= jax.random.bernoulli(dropout, 0.8, hidden.shape)
        return optax.l2_loss(hidden @ params["out"], inputs.sum(1)).mean()

    updates, opt = TX.update(jax.grad(loss_of)(state["params"]), state["opt"])
    return {"params": optax.apply_updates(state["params"], updates), "opt": opt, "key": key}


def main(folder: str, steps: int = 16, die_after: int | None = None) -> dict[str, Any]:
    mesh = jax.make_mesh((jax.device_count(),), ("shards",), (AxisType.Auto,))
    shardings = jax.tree.map(
        lambda leaf: NamedSharding(mesh, jax.P("shards") if leaf.ndim else jax.P()),
        jax.eval_shape(initial_state),
    )
    state = jax.jit(initial_state, out_shardings=shardings)()
    sharded_step = jax.jit(train_step, out_shardings=shardings, donate_argnums=0)
    with relume.Run(folder, keep_last=2) as run:
        start, state = run.resume(state, donate=True)
        for step in range(start + 1, steps + 1):
            state = sharded_step(state, np.random.default_rng(step).random((8, 16), np.float32))
            run.save(step, state)
            if step == die_after:
                run.wait()
                os.kill(os.getpid(), signal.SIGKILL)
    print(f"process {jax.process_index()} went from step {start} to step {steps}")
    return state


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--die-after", type=int)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--coordinator", default="127.0.0.1:29600")
    args = parser.parse_args()
    if args.processes > 1:
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.rank,
            coordinator_bind_address=args.coordinator,
            cluster_detection_method="deactivate",
        )
    main(args.folder, args.steps, args.die_after)
