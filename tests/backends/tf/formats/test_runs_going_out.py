"""What `format="tf"` writes, `tf.train.Checkpoint` restores, or else the save names it."""

import shutil

import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import relume
from keras_support import bits
from relume.plugin import capture
from relume_tools._cli import main
from tf_train_support import (
    LIBRARIES,
    assert_goes_on_alike,
    functional,
    new_run,
    sequential,
    subclassed,
    trained,
)

pytestmark = pytest.mark.filterwarnings("error::relume.InexactWarning")


def read(path, target):
    return tf.train.Checkpoint(**target).read(tf.train.latest_checkpoint(path))


def built(run):
    run["optimizer"].build(run["model"].trainable_variables)
    return run


@LIBRARIES
@pytest.mark.parametrize("make", [sequential, functional, subclassed])
def test_a_run_goes_on_in_tf_train(path, library, make):
    run, other = trained(new_run(library, make)), built(new_run(library, make))
    relume.save(path, run, format="tf")
    read(path, other).assert_consumed()
    assert_goes_on_alike(run, other)


@LIBRARIES
def test_an_optimizer_that_is_built_after_the_read_gets_its_slots(path, library):
    run, other = trained(new_run(library)), new_run(library)
    relume.save(path, run, format="tf")
    status = read(path, other)
    built(other)
    status.assert_consumed()
    assert_goes_on_alike(run, other)


def test_a_wrapped_optimizer_in_the_middle_of_a_window(path):
    def make():
        inner = keras.optimizers.Nadam(gradient_accumulation_steps=2, use_ema=True)
        return new_run(keras, optimizer=keras.optimizers.LossScaleOptimizer(inner))

    run, other = trained(make()), built(make())
    relume.save(path, run, format="tf")
    read(path, other).assert_consumed()
    assert_goes_on_alike(run, other)


@pytest.mark.parametrize("kind", ["Adafactor", "Muon"])
def test_slots_that_only_the_list_of_all_variables_leads_to(path, kind):
    run, other = (new_run(keras, optimizer=getattr(keras.optimizers, kind)()) for _ in "12")
    relume.save(path, trained(run), format="tf")
    read(path, built(other)).assert_consumed()
    assert_goes_on_alike(run, other)


def test_a_saved_checkpoint_is_handed_back_too(path, tmp_path):
    run, other = trained(new_run(keras, functional)), built(new_run(keras, functional))
    relume.save(tmp_path / "own", run)
    assert main(["convert", str(tmp_path / "own"), str(path), "--format", "tf"]) == 0
    read(shutil.move(path, tmp_path / "moved"), other).assert_consumed()
    assert_goes_on_alike(run, other)


def test_what_the_first_release_saved_is_handed_back_or_named(path):
    state = trained(new_run(keras)) | {"graph": functional(keras)}
    snapshot = capture(state)
    for item in snapshot.record.tree.values():
        item.notes = None  # That release kept none.
    with pytest.warns(relume.InexactWarning, match=r"bring back optimizer, graph/layers$"):
        relume.save(path, snapshot, format="tf")
    read(path, {"model": (model := sequential(keras))}).expect_partial()
    assert bits(model) == bits(state["model"])


@LIBRARIES
def test_a_model_at_the_root(path, library):
    model, other = functional(library), functional(library)
    relume.save(path, model, format="tf")
    tf.train.Checkpoint(other).read(tf.train.latest_checkpoint(path)).assert_consumed()
    assert bits(other) == bits(model)


def test_iterators_and_generators(path):
    def make(seed):
        data = tf.data.Dataset.range(9).shuffle(4, seed=seed)
        noise = tf.random.Generator.from_seed(seed)
        return {"data": iter(data), "arrays": data.as_numpy_iterator(), "noise": noise}

    state, other = make(1), make(1)
    next(state["data"]), next(state["arrays"]), state["noise"].normal(())
    relume.save(path, state, format="tf")
    read(path, other).assert_consumed()
    assert other.pop("noise").normal(()) == state.pop("noise").normal(())
    for name in state:
        assert [*map(int, other[name])] == [*map(int, state[name])]


def test_layers_in_a_list_need_a_built_optimizer_in_keras_3(path):
    def make(library):
        return subclassed(library, list)

    run, other = trained(new_run(keras, make)), built(new_run(keras, make))
    with pytest.warns(relume.InexactWarning, match="model/blocks/0/kernel.*build that before"):
        relume.save(path / "run", run, format="tf")
    read(path / "run", other).assert_consumed()
    assert_goes_on_alike(run, other)
    with pytest.warns(relume.InexactWarning, match="only relume will bring back model/blocks/0"):
        relume.save(path / "weights", {"model": make(keras)}, format="tf")

    model, other = make(tf_keras), make(tf_keras)
    model.add_weight("loose", (), initializer="ones"), other.add_weight("loose", ())
    relume.save(path / "old", {"model": model}, format="tf")
    read(path / "old", {"model": other}).assert_consumed()
    assert bits(other) == bits(model)


def with_dropout():
    return keras.Sequential([keras.Input((1,)), keras.layers.Dropout(0.5)])


def with_a_metric():
    layer = keras.Model()
    layer.seen = keras.metrics.Sum()
    return layer


def with_a_loose_weight():
    layer = keras.Model()
    layer.add_weight(shape=(), name="loose")
    return layer


@pytest.mark.parametrize(
    ("make", "lost"),
    [
        (lambda: 7, "item"),
        (relume.RNG, "item/"),
        (lambda: np.ones(2, ml_dtypes.float8_e4m3fn), "item"),
        (lambda: tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0), "item/keys"),
        (lambda: keras.layers.StringLookup(vocabulary=["a"]), "item/vocabulary"),
        (with_dropout, "item/layers/0/seed_generator/state"),
        (with_a_metric, "item/seen/total"),
        (with_a_loose_weight, "item/weights/loose"),
    ],
)
def test_what_tf_train_cannot_restore_is_named(path, make, lost):
    with pytest.warns(relume.InexactWarning, match=f"only relume will bring back {lost}"):
        relume.save(path, {"item": make(), "w": tf.Variable(3)}, format="tf")
    read(path, {"w": (w := tf.Variable(0))}).expect_partial()
    assert w.numpy() == 3
