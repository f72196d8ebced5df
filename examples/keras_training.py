"""A Keras run that stops in the middle of an accumulation window, and resumes bit for bit.

python examples/keras_training.py runs/a --stop-after 4   # stops early
python examples/keras_training.py runs/a                  # resumes
python examples/keras_training.py runs/b                  # never stops, and ends the same
"""

import argparse
import hashlib

import keras
import numpy as np
import tensorflow as tf

import relume

STEPS, WINDOW = 12, 3


def make_state():
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((8,)),
            keras.layers.Dense(16, activation="relu"),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(1),
        ]
    )
    rate = keras.optimizers.schedules.CosineDecay(0.01, STEPS)
    optimizer = keras.optimizers.AdamW(rate, gradient_accumulation_steps=WINDOW, use_ema=True)
    x = np.random.default_rng(0).normal(size=(40, 8)).astype("float32")
    data = tf.data.Dataset.from_tensor_slices((x, x.sum(axis=1, keepdims=True)))
    batches = iter(data.shuffle(40, seed=0).repeat().batch(8))
    return {"model": model, "optimizer": optimizer, "batches": batches, "rng": relume.RNG()}


def train(folder, stop_after=STEPS):
    """Train from where the folder left off, and give a digest of every variable."""
    with relume.Run(folder, keep_last=2) as run:
        start, state = run.resume(make_state())
        model, optimizer = state["model"], state["optimizer"]
        for step in range(start, stop_after):
            x, y = next(state["batches"])
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
            weights = model.trainable_variables
            optimizer.apply(tape.gradient(loss, weights), weights)
            run.save(step + 1, state, metrics={"loss": float(loss)})
            print(f"step {step + 1}: loss {loss:.4f}")
            if run.stop_requested():
                break
    variables = model.variables + optimizer.variables
    return hashlib.sha256(b"".join(v.numpy().tobytes() for v in variables)).hexdigest()[:16]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder")
    parser.add_argument("--stop-after", type=int, default=STEPS)
    print("state", train(**vars(parser.parse_args())))
