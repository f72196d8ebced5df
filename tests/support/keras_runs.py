"""Fits that are broken in mid-epoch, beside unbroken ones. `python keras_runs.py FOLDER` kills."""

import os
import signal
import sys
import warnings
from contextlib import nullcontext, suppress
from pathlib import Path

import keras
import numpy as np

import relume
from keras_support import batch
from relume_integrations.keras import RunCallback

X, Y = batch(0, 14)


class Crash(Exception):
    pass


def crash(run):
    raise Crash


def kill(run):
    run.wait()
    os.kill(os.getpid(), signal.SIGKILL)


class Reshuffled(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.order = np.arange(14)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        rows = self.order[4 * index : 4 * index + 4]
        return X[rows], Y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


class Jittered(Reshuffled):
    def __init__(self):
        super().__init__()
        self.jitter = np.random.default_rng(0)

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + self.jitter.random(dtype=np.float32), y


def dataset(change=lambda batches: batches):
    import tensorflow as tf

    return {"x": change(tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(14, seed=1).batch(4))}


def torch_loader():
    from torch.utils.data import DataLoader

    return {"x": DataLoader(list(zip(X, Y, strict=True)), 4, shuffle=True)}


DATA = {
    "arrays": lambda: {"x": X, "y": Y, "batch_size": 4, "validation_data": (X, Y)},
    "PyDataset": lambda: {"x": Reshuffled()},
    "its own generator": lambda: {"x": Jittered()},
    "generator": lambda: {"x": (batch(step, 4) for step in range(99)), "steps_per_epoch": 4},
    "tf.data": dataset,
    "repeated": lambda: dataset(lambda all: all.repeat()) | {"steps_per_epoch": 5},
    "unknown length": lambda: dataset(lambda all: all.filter(lambda x, y: True)),
    "DataLoader": torch_loader,
}


class Journal(keras.callbacks.Callback):
    """Has state that relume knows nothing of, and halves the rate as each epoch begins."""

    def __init__(self):
        self.losses, self.noise = [], np.random.default_rng(0)

    def on_epoch_begin(self, epoch, logs=None):
        rate = self.model.optimizer.learning_rate
        rate.assign(rate * self.noise.uniform(0.4, 0.6))

    def on_epoch_end(self, epoch, logs=None):
        self.losses.append(logs["loss"])


def fit(folder, data, at=None, action=crash, *, steps_per_execution=1, is_eager=False):
    """Fit for three epochs, and act before a batch. Give the first batch trained, and the end."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.3), keras.layers.Dense(2)])
    journal, begun = Journal(), []
    optimizer = keras.optimizers.SGD(0.1, momentum=0.5)
    model.compile(optimizer, "mse", run_eagerly=is_eager, steps_per_execution=steps_per_execution)

    def before_batch(number, logs):
        begun.append((len(journal.losses), number))
        if begun[-1] == at:
            action(run)

    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_begin=before_batch), journal]
    with relume.Run(folder, every=1, keep_last=1) if folder else nullcontext() as run:
        if run:
            callbacks.append(RunCallback(run, callbacks=[journal]))
        model.fit(**DATA[data](), epochs=3, verbose=0, callbacks=callbacks)
    variables = [*model.variables, *model.optimizer.variables]
    end = [keras.ops.convert_to_numpy(each).tobytes() for each in variables]
    return begun[0], (end, journal.losses)


def check_crashes(folder, data, points=((1, 0), (2, 2)), **options):
    for at in points:
        with suppress(Crash):
            fit(folder, data, at, **options)
            raise AssertionError(f"{data}: the fit never came to {at}")
    first, end = fit(folder, data, **options)
    assert end == fit(None, data, **options)[1], data
    assert first >= (2, 1), f"{data}: it went back to {first}"


def check_kills(folder):
    """Fork before the backend has started any thread."""
    for at in ((0, 3), (2, 2)):
        if (child := os.fork()) == 0:
            try:
                fit(folder, "arrays", at, kill)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert fit(folder, "arrays") == ((2, 2), fit(None, "arrays")[1])


if __name__ == "__main__":
    warnings.simplefilter("error", relume.InexactWarning)
    root = Path(sys.argv[1])
    check_kills(root / "killed")
    check_crashes(root / "two at once", "arrays", [(2, 2)], steps_per_execution=2)
    for name in sys.argv[2:]:
        check_crashes(root / name, name, [(2, 2)])
