"""`Source`, `grow=` and `check_trainable="saved"` on Keras's models and optimizers."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import relume
from relume import Source


def training(tokens, steps, frozen=False):
    layers = [keras.layers.Embedding(tokens, 4), keras.layers.Dense(4), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers])
    layers[2].trainable = not frozen
    state = {"model": model, "optimizer": keras.optimizers.Adam(0.1)}
    for _ in range(steps):
        step(state)
    return state


def step(state):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.square(state["model"](np.int32([[0, 1, 4]]))))
    variables = state["model"].trainable_variables
    state["optimizer"].apply(tape.gradient(loss, variables), variables)


def path_of(path, ending):
    with relume.open(path) as checkpoint:
        return next(p for p in checkpoint.leaves if p.startswith("model") and p.endswith(ending))


@pytest.mark.parametrize(("steps", "frozen"), [(0, False), (1, False), (0, True)])
def test_a_model_grows_and_turns_with_its_slots(path, steps, frozen):
    before, after = training(5, 2, frozen), training(8, steps)
    relume.save(path, before)
    new_rows = after["model"].weights[0].numpy()[5:]
    kernel = path_of(path, "kernel")
    options = {"sources": {kernel: Source(kernel).T}, "check_trainable": "saved"}
    relume.restore(path, after, grow=[path_of(path, "embeddings")], **options)
    assert after["model"].layers[2].trainable is not frozen
    for name, rest in [("model", new_rows), ("optimizer", np.zeros((3, 4), np.float32))]:
        for old, new in zip(before[name].variables, after[name].variables, strict=True):
            expected = old.numpy().T if old.shape == (4, 4) else old.numpy()
            if old.shape == (5, 4):
                expected = np.concatenate([expected, rest])
            np.testing.assert_array_equal(new.numpy(), expected, strict=True)
    step(after)


@pytest.mark.parametrize("make", [tf.Variable, tf.constant])
def test_a_large_array_keeps_its_rest(path, make):
    saved = np.arange(600 * 500, dtype=np.float32).reshape(600, 500)
    relume.save(path, {"w": saved})
    target = {"w": make(np.full((600, 700), -1, np.float32))}
    found = relume.restore(path, target, sources={"w": Source("w").T}, grow=["w"])["w"]
    np.testing.assert_array_equal(found, np.pad(saved.T, (0, 100), constant_values=-1))
