"""Rehearsals of real training in each framework."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx
from flax.training.train_state import TrainState

import relume
from rehearsed_demo import DEMO, split
from relume_tools import rehearse

DATA = np.arange(24, dtype=np.float32).reshape(8, 3) / 24
ADAM = optax.adam(0.1)


def test_the_demo_passes():
    def step(state):
        DEMO["learn"](state)

    verdict = rehearse(DEMO["make_state"], step, steps=5)
    assert verdict.ok and not verdict.warnings and not verdict.notes, str(verdict)


@pytest.mark.parametrize(
    ("item", "named"),
    [
        ("optimizer", "optimizer.state"),
        ("scheduler", "scheduler.last_epoch"),
        ("ema", "ema.n_averaged"),
        ("pending", "relume_torch.Gradients"),
        ("sampler", "sampler"),
        ("rng", "relume.RNG()"),
    ],
)
def test_each_item_that_the_demo_leaves_out_is_named(item, named):
    beside = {}

    def make_state():
        state, rest = split(item)
        beside.update(rest)
        return state

    def step(state):
        DEMO["learn"](state | beside)

    verdict = rehearse(make_state, step, steps=5)
    assert not verdict.ok and named in "\n".join(verdict.causes), str(verdict)


def learn(state):
    state["optimizer"].zero_grad()
    state["model"](torch.randn(4, 3)).square().sum().backward()
    state["optimizer"].step()


def test_an_optimizer_that_a_wrapper_forgets_is_named_while_its_rate_is_zero():
    class Wrapper:
        def __init__(self, inner):
            self.inner, self.step, self.zero_grad = inner, inner.step, inner.zero_grad

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    def make_state():
        model = torch.nn.Linear(3, 1)
        optimizer = Wrapper(torch.optim.Adam(model.parameters(), lr=0))
        return {"model": model, "optimizer": optimizer, "rng": relume.RNG()}

    verdict = rehearse(make_state, learn)
    assert not verdict.ok and verdict.causes[0].startswith("optimizer.inner.state "), str(verdict)


def test_hooks_compilation_and_stale_gradients_raise_no_alarm():
    def make_state():
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
        outputs = {}
        model[0].register_forward_hook(lambda layer, x, y: outputs.update(last=y))
        optimizer = torch.optim.AdamW(model.parameters())
        optimizer.register_step_post_hook(lambda *arguments: None)
        compiled = torch.compile(model, backend="eager")
        return {"model": compiled, "optimizer": optimizer, "rng": relume.RNG()}

    verdict = rehearse(make_state, learn)
    assert verdict.ok, str(verdict)


def test_a_donated_array_that_is_still_held_raises_no_alarm():
    held = []

    def step(state):
        held[:] = [state["w"]]
        state["w"] = state["w"] + 1
        held[0].delete()

    verdict = rehearse(lambda: {"w": jnp.zeros(2)}, step)
    assert verdict.ok, str(verdict)


def test_a_plain_loader_that_starts_again_is_named():
    beside = {}

    def make_state():
        beside["batches"] = iter(torch.utils.data.DataLoader(DATA))
        return {"w": torch.zeros(1, 3), "rng": relume.RNG()}

    def step(state):
        state["w"] += next(beside["batches"])

    verdict = rehearse(make_state, step)
    assert not verdict.ok and verdict.causes[0].startswith("step().beside.batches"), str(verdict)


def test_linen_raises_no_alarm():
    model = linen.Dense(1)

    def make_state():
        params = model.init(jax.random.key(0), DATA)
        train = TrainState.create(apply_fn=model.apply, params=params, tx=ADAM)
        return {"train": train, "key": jax.random.key(1)}

    @jax.jit
    def step(state):
        key, noise = jax.random.split(state["key"])
        batch = jax.random.normal(noise, (4, 3))
        grads = jax.grad(lambda params: model.apply(params, batch).sum())(state["train"].params)
        return {"train": state["train"].apply_gradients(grads=grads), "key": key}

    verdict = rehearse(make_state, step)
    assert verdict.ok, str(verdict)


@nnx.jit
def learn_nnx(model, optimizer):
    optimizer.update(model, nnx.grad(lambda model: jnp.square(model(DATA)).sum())(model))


@pytest.mark.parametrize("forgets", [False, True])
def test_nnx_passes_only_with_its_optimizer(forgets):
    beside = {}

    def make_state():
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        beside["optimizer"] = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
        return {"model": model} | ({} if forgets else beside)

    verdict = rehearse(make_state, lambda state: learn_nnx(state["model"], beside["optimizer"]))
    assert verdict.ok != forgets and ("optimizer.opt_state" in str(verdict)) == forgets, str(
        verdict
    )


def test_keras_raises_no_alarm():
    def make_state():
        layers = [keras.Input((3,)), keras.layers.Dropout(0.5), keras.layers.Dense(1)]
        model = keras.Sequential(layers)
        model.compile("adam", "mse", metrics=["mae"])
        return {"model": model, "optimizer": model.optimizer, "rng": relume.RNG()}

    def step(state):
        state["model"].train_on_batch(DATA, DATA[:, :1])

    verdict = rehearse(make_state, step, steps=1)
    assert verdict.ok, str(verdict)
