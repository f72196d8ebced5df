"""Small Keras models and a training step that work on each of Keras's backends."""

import keras
import numpy as np
from keras import layers

import relume
from relume_integrations.keras import RunCallback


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


def fit(folder, *before, epochs=4, **options):
    """Run `fit` from a fresh start with the callback, and give the model and the epochs it ran."""
    # Another seed leaves a resumed run nothing in common with the first but the checkpoint.
    keras.utils.set_random_seed(len(relume.Run(folder).steps()))
    model = sequential()
    optimizer = keras.optimizers.Adam(0.1, gradient_accumulation_steps=2, use_ema=True)
    model.compile(optimizer, "mse", run_eagerly=keras.backend.backend() != "jax")
    plateau = keras.callbacks.ReduceLROnPlateau("loss", patience=2, min_delta=1e9)
    with relume.Run(folder) as run:
        callbacks = [*before, plateau, RunCallback(run, callbacks=[plateau], **options)]
        history = model.fit(*batch(0, 12), 4, epochs, 0, callbacks, shuffle=False)
    return model, history.epoch


def at_batch(epoch, action):
    """Give a callback that acts after the first batch of an epoch."""

    class Interruption(keras.callbacks.Callback):
        def on_epoch_begin(self, number, logs=None):
            self.due = number == epoch

        def on_train_batch_end(self, batch, logs=None):
            if self.due and batch == 0:
                action(self.model)

    return Interruption()
