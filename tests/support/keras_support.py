"""Small Keras models and a training step that work on each of Keras's backends."""

import keras
import numpy as np
from keras import layers


def sequential(frozen=()):
    model = keras.Sequential(
        [
            keras.Input((4,)),
            layers.Dense(4),
            layers.Dense(4),
            layers.BatchNormalization(),
            layers.Dropout(0.3),
            layers.Dense(2),
        ]
    )
    for index in frozen:
        model.layers[index].trainable = False
    return model


def batch(step, size=8):
    generator = np.random.default_rng(step)
    return generator.random((size, 4), np.float32), generator.random((size, 2), np.float32)


def bits(*owners):
    """Give the exact contents of every variable, in Keras's own order."""
    arrays = [np.asarray(v.numpy()) for owner in owners for v in owner.variables]
    return [(array.dtype.name, array.shape, array.tobytes()) for array in arrays]


def train(model, optimizer, steps):
    """Take eager steps on TensorFlow."""
    import tensorflow as tf

    for step in steps:
        x, y = batch(step)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
            loss = optimizer.scale_loss(loss) if hasattr(optimizer, "scale_loss") else loss
        variables = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
