"""A Keras `fit` that can be killed at any batch, on any backend: `python keras_fit.py FOLDER`."""

import sys

import keras
import numpy as np
from keras import layers

import relume
from relume_integrations.keras import RunCallback

keras.utils.set_random_seed(0)
x = np.random.normal(size=(64, 8)).astype("float32")
model = keras.Sequential(
    [keras.Input((8,)), layers.Dense(16), layers.Dropout(0.2), layers.Dense(1)]
)
model.compile("adam", "mse")
stop = keras.callbacks.EarlyStopping("loss", patience=2, restore_best_weights=True)

with relume.Run(sys.argv[1], every=5, keep_last=2) as run:
    callbacks = [stop, RunCallback(run, callbacks=[stop])]
    model.fit(x, x.sum(axis=1), batch_size=8, epochs=3, callbacks=callbacks, verbose=2)
