import os
import signal

import keras
import pytest

import relume
import relume_tf.keras
from keras_support import at_batch, batch, bits, fit
from relume_integrations.keras import RunCallback


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    model, _ = fit(tmp_path_factory.mktemp("unbroken"))
    assert model.optimizer.learning_rate < 0.05
    return bits(model, model.optimizer)


def crash(model):
    raise KeyboardInterrupt


def test_a_crash_loses_only_its_epoch(path, unbroken):
    with pytest.raises(KeyboardInterrupt):
        fit(path, at_batch(1, crash))
    for expected in ([1, 2, 3], []):
        model, epochs = fit(path)
        assert epochs == expected
        assert bits(model, model.optimizer) == unbroken
    assert all("loss" in step.metrics for step in relume.Run(path).history())


def test_preemption_finishes_the_epoch_and_saves(path, unbroken):
    preempt = at_batch(1, lambda model: os.kill(os.getpid(), signal.SIGTERM))
    assert fit(path, preempt, every=3, state={"seen": 7})[1] == [0, 1]
    state = {"seen": 0}
    model, epochs = fit(path, every=3, state=state)
    assert (epochs, relume.Run(path).steps(), state) == ([2, 3], [2, 3, 4], {"seen": 7})
    assert bits(model, model.optimizer) == unbroken


def test_an_epoch_that_was_cut_short_is_not_saved(path):
    fit(path, at_batch(1, lambda model: setattr(model, "stop_training", True)))
    assert relume.Run(path).steps() == [1]


def test_an_unbuilt_model_is_refused_on_the_first_start(path):
    model = keras.Sequential([keras.layers.Dense(2)])
    model.compile("sgd", "mse")
    with pytest.raises(relume.ContractError, match="not built"):
        model.fit(*batch(0), verbose=0, callbacks=[RunCallback(relume.Run(path))])


def test_fit_still_starts_at_the_private_initial_epoch():
    assert keras.Model()._initial_epoch is None
    model = keras.Sequential([keras.layers.Dense(2)])
    model.compile("sgd", "mse")
    skip = keras.callbacks.LambdaCallback(
        on_train_begin=lambda logs: setattr(model, "_initial_epoch", 2)
    )
    assert model.fit(*batch(0), epochs=3, verbose=0, callbacks=[skip]).epoch == [2]


def test_the_backend_gives_the_same_callback():
    assert relume_tf.keras.RunCallback is RunCallback
