import os
import signal
import warnings

import keras
import numpy as np
import pytest

import keras_runs
import relume
import relume_tf.keras
from keras_support import at_batch, batch, bits, fit, sequential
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


def test_preemption_finishes_the_batch_and_saves(path, unbroken):
    preempt = at_batch(1, lambda model: os.kill(os.getpid(), signal.SIGTERM))
    assert fit(path, preempt, every=3, state={"seen": 7})[1] == [0, 1]
    assert relume.open(path).metadata["relume.keras"]["total"] == 4
    state = {"seen": 0}
    model, epochs = fit(path, every=3, state=state)
    assert (epochs, relume.Run(path).steps(), state) == ([1, 2, 3], [2, 3, 4], {"seen": 7})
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


@pytest.mark.filterwarnings("error::relume.InexactWarning")
@pytest.mark.parametrize("data", [name for name in keras_runs.DATA if name != "DataLoader"])
def test_crashes_in_mid_epoch(path, data):
    keras_runs.check_crashes(path, data, is_eager=True)


def test_a_save_at_the_last_batch_of_data_of_unknown_length(path):
    keras_runs.check_crashes(path, "unknown length", [(2, 4)], is_eager=True)


def small_fit(run, *others, listed=None, epochs=9, **data):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    model.compile("sgd", "mse", run_eagerly=True)
    data = data or {"x": keras_runs.X, "y": keras_runs.Y, "batch_size": 5}
    with run:
        callbacks = [*others, RunCallback(run, callbacks=others if listed is None else listed)]
        history = model.fit(**data, epochs=epochs, verbose=0, callbacks=callbacks)
    return history.epoch, bits(model)


def test_a_fit_that_stopped_early_stays_ended_until_it_has_more_patience(path):
    def stopper(patience):
        return keras.callbacks.EarlyStopping("loss", 9.0, patience, restore_best_weights=True)

    epochs, end = small_fit(relume.Run(path), stopper(2))
    assert epochs == [0, 1, 2]
    assert small_fit(relume.Run(path), stopper(2)) == ([], end)
    assert small_fit(relume.Run(path), stopper(3)) == ([3], end)


def test_a_threshold_keeps_its_sign_on_a_resume(path):
    for epochs in (1, 3):
        plateau = keras.callbacks.ReduceLROnPlateau("loss", min_delta=9.0)
        small_fit(relume.Run(path), plateau, epochs=epochs)
    assert plateau.wait == 2


def test_a_saved_callback_that_comes_later_is_warned_of(path):
    model, stopper = sequential(), keras.callbacks.EarlyStopping("loss")
    model.compile("sgd", "mse", run_eagerly=True)
    with relume.Run(path) as run, pytest.warns(relume.InexactWarning, match="list it last"):
        model.fit(*batch(0), verbose=0, callbacks=[RunCallback(run, callbacks=[stopper]), stopper])


def test_a_run_by_epochs_goes_on_by_batches_and_by_time(path):
    small_fit(relume.Run(path), epochs=2)
    small_fit(relume.Run(path, every=4), epochs=3)
    end = small_fit(relume.Run(path, every_seconds=1e-9), epochs=4)[1]
    assert relume.Run(path).steps() == [1, 2, 8, 9, 10, 11, 12]
    assert end == small_fit(relume.Run(path.with_name("unbroken")), epochs=4)[1]


def test_a_folder_of_the_release_goes_on(path):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    model.compile("sgd", "mse")
    model.optimizer.build(model.trainable_variables)
    counters = {"wait": 5, "best": 0.0, "cooldown_counter": 0}
    state = {"model": model, "optimizer": model.optimizer, "rng": relume.RNG()}
    with relume.Run(path) as run:
        run.save(2, state | {"callbacks": [counters]})
    plateau = keras.callbacks.ReduceLROnPlateau("loss")
    assert small_fit(relume.Run(path), plateau, epochs=3)[0] == [2]
    assert plateau.wait == 6


def test_a_callbacks_state_is_saved_or_named(path):
    class Annealing(keras.callbacks.Callback):
        def __init__(self, setting):
            self.setting, self.weight, self.opaque = setting, keras.Variable(1.0), None

        def on_epoch_end(self, epoch, logs=None):
            self.weight.assign(self.weight / 2)
            self.opaque = object()

    class WithState(Annealing):
        def state_dict(self):
            return {"weight": float(self.weight)}

        def load_state_dict(self, state):
            self.weight.assign(state["weight"])

    with pytest.warns(relume.InexactWarning, match=r"\['weight', 'opaque'\].*list it"):
        small_fit(relume.Run(path / "unlisted"), Annealing(1), listed=[], epochs=1)
    for epochs in (1, 2):
        with pytest.warns(relume.InexactWarning, match="Annealing.opaque has changed"):
            small_fit(relume.Run(path / "listed"), last := Annealing(epochs), epochs=epochs)
        with warnings.catch_warnings(action="error", category=relume.InexactWarning):
            small_fit(relume.Run(path / "own"), own := WithState(epochs), epochs=epochs)
    assert (float(last.weight), float(own.weight), last.setting) == (0.25, 0.25, 2)


def test_an_iterator_in_a_callback_is_named(path):
    class Scheduled(keras.callbacks.Callback):
        def __init__(self):
            self.rates = iter([0.1, 0.01])

        def on_epoch_begin(self, epoch, logs=None):
            self.model.optimizer.learning_rate = next(self.rates)

    with pytest.warns(relume.InexactWarning, match="Scheduled.rates has changed"):
        small_fit(relume.Run(path), Scheduled(), epochs=1)


def test_keras_own_callbacks_are_not_warned_of(path):
    stock = keras.callbacks
    with warnings.catch_warnings(action="error", category=relume.InexactWarning):
        for epochs in (1, 2):
            listed = [stock.EarlyStopping("loss"), stock.ReduceLROnPlateau("loss")]
            others = [
                stock.CSVLogger(path.with_name("log.csv")),
                stock.LambdaCallback(on_epoch_end=lambda epoch, logs: None),
                stock.LearningRateScheduler(lambda epoch: 0.1),
                stock.TerminateOnNaN(),
            ]
            trained, _ = small_fit(relume.Run(path), *listed, *others, listed=listed, epochs=epochs)
    assert trained == [1]


def test_data_that_runs_across_epochs_is_replayed_only_under_a_schedule(path):
    def go(folder, epochs, **schedule):
        data = keras_runs.DATA["generator"]()
        return small_fit(relume.Run(path / folder, **schedule), epochs=epochs, **data)[1]

    go("a", 1), go("b", 1)
    with pytest.warns(relume.InexactWarning, match="give the Run every="):
        go("a", 2)
    assert go("b", 2, every=100) == go("unbroken", 2)


def test_a_fit_whose_iterator_is_out_of_reach_saves_only_by_epochs(path):
    def drive(run):
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
        model.compile("sgd", "mse")
        callbacks = keras.callbacks.CallbackList([RunCallback(run)], model=model, epochs=1)
        with run:
            callbacks.on_train_begin()
            callbacks.on_epoch_end(0, {"loss": np.float32(1)})
        return run.steps()

    assert drive(relume.Run(path)) == [1]
    with pytest.raises(relume.UnsupportedError, match="cannot resume inside an epoch"):
        drive(relume.Run(path, every=1))


@pytest.mark.parametrize(("batches", "saved"), [(2, []), (4, [1])])
def test_an_own_loop_that_reports_only_beginnings_saves_only_whole_epochs(path, batches, saved):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    callback = RunCallback(run := relume.Run(path))
    callback.set_model(model)
    callback.set_params({"epochs": 3, "steps": 4})
    callback.on_train_begin()
    callback.on_epoch_begin(0)
    for number in range(batches):
        callback.on_train_batch_begin(number)
    model.stop_training = True
    callback.on_epoch_end(0, {})
    callback.on_train_end()
    assert run.steps() == saved
