"""The manual's recipe takes a run from torch to JAX to Keras and back, bit for bit."""

import re
from copy import deepcopy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tensorflow as tf
import torch

from exact_trees import assert_exact

PAGE = Path(__file__).parents[2] / "docs/how-to/changing-frameworks.md"


def in_torch(run):
    """Give the weights and both moments as the other frameworks lay them out, and the count."""
    parameters, state = [*run["model"].parameters()], run["optimizer"].state
    moments = ([state[p][name] for p in parameters] for name in ("exp_avg", "exp_avg_sq"))
    arrays = [[t.detach().numpy().T.copy() for t in kind] for kind in (parameters, *moments)]
    return arrays, {int(state[p]["step"]) for p in parameters}


def listed(params):
    return [np.asarray(layer[name]) for layer in params for name in ("kernel", "bias")]


@pytest.mark.filterwarnings("error::relume.InexactWarning")
def test_a_run_goes_from_torch_to_jax_to_keras_and_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    start, to_jax, to_keras, back = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    page = {}
    exec(start, page)
    expected = in_torch(page["first"])
    assert expected[1] == {5} and all(array.all() for kind in expected[0] for array in kind)
    x, ahead = torch.randn(8, 3), deepcopy(page["first"])
    page["train"](ahead, x)
    (after_a_step, _, _), _ = in_torch(ahead)

    exec(to_jax, page)
    params, opt = page["in_jax"]["params"], page["in_jax"]["opt"]
    assert_exact(([*map(listed, (params, opt[0].mu, opt[0].nu))], {int(opt[0].count)}), expected)

    def loss(params):
        hidden = jnp.tanh(x.numpy() @ params[0]["kernel"] + params[0]["bias"])
        return jnp.mean((hidden @ params[1]["kernel"] + params[1]["bias"]) ** 2)

    @jax.jit
    def step(params, opt):
        return optax.apply_updates(params, page["adam"].update(jax.grad(loss)(params), opt)[0])

    for found, wanted in zip(listed(step(params, opt)), after_a_step, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)

    exec(to_keras, page)
    model, optimizer = page["model"], page["optimizer"]
    moments = [variable.numpy() for variable in optimizer.variables[2:]]
    arrays = [model.get_weights(), moments[::2], moments[1::2]]
    assert_exact((arrays, {int(optimizer.iterations)}), expected)
    with tf.GradientTape() as tape:
        value = tf.reduce_mean(model(x.numpy()) ** 2)
    optimizer.apply(tape.gradient(value, model.trainable_variables))
    for found, wanted in zip(model.get_weights(), after_a_step, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)

    exec(back, page)
    assert_exact(in_torch(page["last"]), in_torch(page["first"]))
