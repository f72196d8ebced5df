"""Reuse with each framework's own arrays, and its own ways of changing one unseen."""

import numpy as np
import pytest

import relume
from run_support import inodes, saves_held

pytestmark = pytest.mark.usefixtures("without_waiting_for_the_disk")
BASE = np.random.default_rng(0).random((300, 300), np.float32)


def check_run(folder, state, train, tamper):
    """`train` adds 1 to the head, and `tamper` to one element of the base. Each gives the state."""
    with relume.Run(folder) as run:
        for step in range(1, 7):
            state = train(tamper(state) if step == 5 else state)
            run.save(step, state)
    tampered = BASE.copy()
    tampered[150, 7] += 1
    for step in range(1, 7):
        saved = relume.load(run.path(step))
        assert (saved["head"] == step).all()
        assert np.array_equal(saved["base"], BASE if step < 5 else tampered)
    assert inodes(run.path(1)) & inodes(run.path(3)) and inodes(run.path(2)) & inodes(run.path(4))


def test_torch_with_a_write_that_no_version_counter_sees(folder):
    import torch

    def train(state):
        state["head"].data += 1
        return state

    def tamper(state):
        state["base"].data[150, 7] += 1
        return state

    base = torch.nn.Parameter(torch.tensor(BASE), requires_grad=False)
    check_run(folder, {"base": base, "head": torch.nn.Parameter(torch.zeros(9))}, train, tamper)


def test_jax(folder):
    import jax.numpy as jnp

    check_run(
        folder,
        {"base": jnp.array(BASE), "head": jnp.zeros(9)},
        train=lambda state: state | {"head": state["head"] + 1},
        tamper=lambda state: state | {"base": state["base"].at[150, 7].add(1)},
    )


def test_jax_arrays_may_be_donated_or_deleted_before_they_are_written(folder):
    import jax

    state = [jax.numpy.array(BASE), jax.numpy.array(BASE)]
    with relume.Run(folder) as run, saves_held():
        run.save(1, state)
        trained = jax.jit(lambda x: x * 0, donate_argnums=0)(state[0])
        state[1].delete()
        assert not trained.any() and run.steps() == []
    assert np.array_equal(relume.load(folder), [BASE, BASE])


def test_tensorflow(folder):
    import tensorflow as tf

    def train(state):
        state["head"].assign_add(tf.ones(9))
        return state

    def tamper(state):
        state["base"].scatter_nd_add([[150, 7]], [1.0])
        return state

    state = {"base": tf.Variable(BASE, trainable=False), "head": tf.Variable(tf.zeros(9))}
    check_run(folder, state, train, tamper)
