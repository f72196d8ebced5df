"""Equinox's modules, which are immutable and have functions among their leaves."""

from functools import partial

import jax
import optax

from zoo_cases import Case

OPTIMIZER = optax.adam(0.1)


def make(name):
    import equinox as eqx

    key, nn = jax.random.key(0), eqx.nn
    if name == "Linear":
        model = nn.Linear(3, 3, key=key)
    elif name == "MLP":
        model = nn.MLP(3, 3, 4, 1, key=key)
    else:
        layers = [nn.Linear(3, 3, key=key), nn.Lambda(jax.nn.gelu), nn.Dropout()]
        model = nn.Sequential([*layers, nn.BatchNorm(3, "batch", mode="batch")])
    slots = OPTIMIZER.init(eqx.filter(model, eqx.is_inexact_array))
    return {"model": model, "statistics": nn.State(model), "slots": slots, "key": key}


def step(state):
    import equinox as eqx

    key, now = jax.random.split(state["key"])

    def loss(model):
        x, statistics = jax.random.normal(now, (4, 3)), state["statistics"]
        if isinstance(model, eqx.nn.Sequential):
            call = partial(model, state=statistics, key=now)
            y, statistics = jax.vmap(call, out_axes=(0, None), axis_name="batch")(x)
        else:
            y = jax.vmap(model)(x)
        return ((y - 1) ** 2).mean(), statistics

    gradients, statistics = eqx.filter_grad(loss, has_aux=True)(state["model"])
    updates, slots = OPTIMIZER.update(gradients, state["slots"])
    model = eqx.apply_updates(state["model"], updates)
    return {"model": model, "statistics": statistics, "slots": slots, "key": key}


CASES = [
    Case("Equinox", "`Linear`", partial(make, "Linear"), step),
    Case("Equinox", "`MLP`", partial(make, "MLP"), step),
    Case("Equinox", "`Sequential` with `BatchNorm` and its `State`", partial(make, ""), step),
]
