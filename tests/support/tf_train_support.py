"""Runs in Keras 3 and in tf_keras, for the tests that trade them with TensorFlow and Keras."""

import keras
import pytest
import tf_keras

from keras_support import bits, train

LIBRARIES = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])


def sequential(library):
    """Its first two layers have one shape, so that only an ID tells their slots apart."""
    dense = library.layers.Dense
    return library.Sequential([library.Input((4,)), dense(4), dense(4), dense(2)])


def functional(library):
    """It has a bare operation, a layer that it calls twice, and models of both kinds inside."""
    layers, inputs = library.layers, library.Input((4,))
    shared, inner_inputs = layers.Dense(4), library.Input((4,))
    inner = library.Model(inner_inputs, layers.BatchNormalization()(inner_inputs * 2))
    return library.Model(inputs, sequential(library)(inner(shared(shared(inputs) + 1))))


def subclassed(library, container=tuple):
    class Net(library.Model):
        def __init__(self):
            super().__init__()
            self.blocks = container(library.layers.Dense(4) for _ in range(2))
            self._head = sequential(library)
            self.scale = self.add_weight(name="gain", shape=(), initializer="random_normal")

        def call(self, x):
            for block in self.blocks:
                x = block(x)
            return self._head(x) * self.scale

    model = Net()
    model(keras.ops.ones((1, 4)))
    return model


def new_run(library, make=sequential, optimizer=None):
    return {"model": make(library), "optimizer": optimizer or library.optimizers.Adam(0.01)}


def trained(run):
    train(run["model"], run["optimizer"], [0])
    return run


def assert_goes_on_alike(run, other):
    """Both have the same state, and still do after another step."""
    for steps in ([], [7]):
        for each in (run, other):
            train(each["model"], each["optimizer"], steps)
        assert bits(other["model"], other["optimizer"]) == bits(run["model"], run["optimizer"])
