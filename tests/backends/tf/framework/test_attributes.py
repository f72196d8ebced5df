"""What a model holds outside its variables, and the flags that freeze it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import relume
from keras_support import batch, bits, sequential, train

pytestmark = pytest.mark.filterwarnings("error::relume.InexactWarning")


class Average:
    def __init__(self, owner, value):
        self.owner, self.totals = owner, [tf.Variable(value, trainable=False)]


def holder(base, value, *, helper=True, calls=0):
    class Holder(base):
        def __init__(self):
            super().__init__()
            self.weight = tf.Variable(value)
            self.calls, self.table = calls, np.arange(3) * (1 + calls)
            if helper:
                self.averages = [Average(self, value)]

    return Holder()


BASES = [tf.Module, keras.Layer, keras.Model, tf_keras.layers.Layer]


@pytest.mark.parametrize("base", BASES)
def test_variables_in_plain_objects_come_back(path, base):
    relume.save(path, {"model": holder(base, 3.0)})
    assert list(relume.open(path).leaves) == ["model/weight", "model/averages/0/totals/0"]
    assert relume.restore(path, {"model": holder(base, 0.0)})["model"].averages[0].totals[0] == 3


def test_a_plain_object_may_share_a_list_with_variables(path):
    saved, target = tf.Module(), tf.Module()
    saved.parts = [tf.Variable(1.0), Average(saved, 3.0)]
    target.parts = [tf.Variable(0.0), Average(target, 0.0)]
    relume.save(path, {"model": saved})
    relume.restore(path, {"model": target})
    assert target.parts[0] == 1 and target.parts[1].totals[0] == 3


def test_a_checkpoint_without_them_restores(path):
    relume.save(path, {"model": holder(tf.Module, 3.0, helper=False)})
    with pytest.warns(relume.InexactWarning, match="lacks averages/0/totals/0"):
        model = relume.restore(path, {"model": holder(tf.Module, 1.0)})["model"]
    assert model.weight == 3 and model.averages[0].totals[0] == 1


@pytest.mark.parametrize("base", BASES)
def test_numbers_and_arrays_that_differ_are_named(path, base):
    relume.save(path, {"model": holder(base, 3.0, calls=7)})
    with pytest.warns(relume.InexactWarning, match="calls was 7, and is 0.*table was int64"):
        relume.restore(path, {"model": holder(base, 0.0)})


def test_a_trained_model_of_ones_own_gives_no_warning(path):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.width, self.offsets = 2, tf.range(2.0)
            self.dense = keras.layers.Dense(2)

        def call(self, x):
            return self.dense(x) + self.offsets

    (saved := Net()).compile("adam", "mse", run_eagerly=True)
    saved.fit(*batch(0), verbose=0)
    relume.save(path, {"model": saved, "optimizer": saved.optimizer})
    (target := Net())(batch(0)[0])
    assert bits(relume.restore(path, {"model": target})["model"].dense) == bits(saved.dense)


@pytest.mark.parametrize("whole", [False, True])
def test_the_saved_layers_are_frozen_and_training_goes_on_exactly(path, whole):
    saved = {"model": sequential(frozen=[0, 2]), "optimizer": keras.optimizers.Adam()}
    train(*saved.values(), range(2))
    relume.save(path, saved)
    target = {"model": sequential(frozen=[1]), "optimizer": keras.optimizers.Adam()}
    if whole:
        target["model"].trainable = False
    assert relume.check(path, target, check_trainable="saved").ok
    assert not target["model"].layers[1].trainable
    relume.restore(path, target, check_trainable="saved")
    for state in (saved, target):
        train(*state.values(), range(2, 4))
    assert bits(*target.values()) == bits(*saved.values())


def test_the_saved_layers_are_frozen_in_tf_keras(path):
    def make(frozen):
        layers = [tf_keras.Input((4,)), tf_keras.layers.Dense(4), tf_keras.layers.Dense(2)]
        model = tf_keras.Sequential(layers)
        model.layers[frozen].trainable = False
        return model

    relume.save(path, {"model": make(0)})
    model = relume.restore(path, {"model": make(1)}, check_trainable="saved")["model"]
    assert [tuple(variable.shape) for variable in model.trainable_variables] == [(4, 2), (2,)]


def test_another_lora_alpha_is_warned_of(path):
    def make(alpha):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
        model.layers[0].enable_lora(1, lora_alpha=alpha)
        return model

    relume.save(path, make(4))
    with pytest.warns(relume.InexactWarning, match="layers/0/lora_alpha"):
        relume.restore(path, make(8))


class Heat(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, value):
        self.value = value

    def __call__(self, step=0):
        return self.value


class Holding(keras.Layer):
    def __init__(self, held):
        super().__init__()
        self._held = held


class Damped(keras.optimizers.SGD):
    def damp(self, value):
        self.damping = value
        return self


FURTHER_IN = {
    "rate": keras.layers.Dropout,
    "kernel_regularizer/l2": lambda value: keras.layers.Dense(
        1, kernel_regularizer=keras.regularizers.L2(value)
    ),
    "_held": lambda value: Holding([value]),
    "_held/value": lambda value: Holding(Heat(value)),
    "_held.value": lambda value: Holding(Heat(value).__call__),
    "learning_rate/value": lambda value: keras.optimizers.SGD(Heat(value)),
    "learning_rate.value": lambda value: keras.optimizers.SGD(Heat(value).__call__),
    "damping": lambda value: Damped().damp(value),
}


@pytest.mark.parametrize("name", FURTHER_IN)
def test_a_number_that_is_further_in_is_named(path, name):
    relume.save(path, FURTHER_IN[name](0.5))
    relume.restore(path, FURTHER_IN[name](0.5))
    with pytest.warns(relume.InexactWarning, match=rf": {name} was \[?0.5"):
        relume.restore(path, FURTHER_IN[name](0.25))
