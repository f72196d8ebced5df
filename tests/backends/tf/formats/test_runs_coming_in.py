"""A run that `tf.train` or Keras saved goes on, with its optimizer and its iterator."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import relume
from keras_support import bits, train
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


def by_tf_train(run, folder):
    return tf.train.Checkpoint(**run).save(folder / "ckpt")


def by_keras(run, folder, name="model.keras"):
    run["model"].compile(run["optimizer"], "mse")
    save = run["model"].save if name.endswith(".keras") else run["model"].save_weights
    save(str(folder / name))
    return folder / name


def restore_by_position(path, target, **options):
    with pytest.warns(relume.InexactWarning) as warned:
        relume.restore(path, target, **options)
    assert ["bound by position" in str(each.message) for each in warned] == [True]


def assert_refused(path, target, message, **options):
    before = bits(*target.values())
    with pytest.raises(relume.ContractError, match=message):
        relume.restore(path, target, **options)
    assert bits(*target.values()) == before


def frozen(library, index):
    model = sequential(library)
    model.layers[index].trainable = False
    return model


@LIBRARIES
@pytest.mark.parametrize("make", [functional, subclassed])
def test_from_tf_train(tmp_path, library, make):
    run, other = trained(new_run(library, make)), new_run(library, make)
    other["optimizer"].learning_rate = 0.5
    prefix = by_tf_train(run, tmp_path)
    before = bits(other["optimizer"])
    assert relume.check(prefix, other).ok and bits(other["optimizer"]) == before
    relume.restore(prefix, other)
    assert_goes_on_alike(run, other)


@LIBRARIES
@pytest.mark.parametrize("kind", ["Adam", "Adafactor"])
def test_slots_follow_their_parameters_into_another_order(tmp_path, library, kind):
    run, other = (new_run(library, optimizer=getattr(library.optimizers, kind)()) for _ in "12")
    trained(run)
    other["optimizer"].build(other["model"].trainable_variables[::-1])
    relume.restore(by_tf_train(run, tmp_path), other)
    for each in (run, other):
        train(each["model"], each["optimizer"], [5])
    assert bits(other["model"]) == bits(run["model"])


OPTIMIZERS = {
    "factored": lambda kinds: kinds.Adafactor(),
    "averaged": lambda kinds: kinds.Adamax(use_ema=True),
    "schedule": lambda kinds: kinds.RMSprop(kinds.schedules.CosineDecay(0.1, 9), momentum=0.5),
}


@LIBRARIES
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_other_optimizers(tmp_path, library, kind):
    run, one, two = (
        new_run(library, optimizer=OPTIMIZERS[kind](library.optimizers)) for _ in "123"
    )
    relume.restore(by_tf_train(trained(run), tmp_path), one)
    restore_by_position(by_keras(run, tmp_path), two, sources={"model": ""})
    assert bits(*one.values()) == bits(*two.values())
    assert_goes_on_alike(run, two)


def test_a_wrapped_optimizer_in_the_middle_of_a_window(tmp_path):
    def make():
        inner = keras.optimizers.Adam(gradient_accumulation_steps=2)
        return new_run(keras, optimizer=keras.optimizers.LossScaleOptimizer(inner))

    run, one, two = trained(make()), make(), make()
    relume.restore(by_tf_train(run, tmp_path), one)
    restore_by_position(by_keras(run, tmp_path), two, sources={"model": ""})
    assert bits(*one.values()) == bits(*two.values())
    assert_goes_on_alike(run, one)


@LIBRARIES
def test_what_does_not_fit_is_refused_before_anything_changes(tmp_path, library):
    kinds = library.optimizers
    run = trained(new_run(library, lambda library: frozen(library, 0)))
    prefix, file = by_tf_train(run, tmp_path), by_keras(run, tmp_path)

    def target(optimizer, index=0):
        return {"model": frozen(library, index), "optimizer": optimizer}

    schedule = kinds.schedules.CosineDecay(0.1, 9)
    assert_refused(prefix, target(kinds.Adam(), 1), "with model/layers/1/bias.*freeze the same")
    assert_refused(prefix, target(kinds.Adam(amsgrad=True)), "missing from the checkpoint")
    assert_refused(prefix, target(kinds.Adam(schedule)), "was a number and is now a schedule")
    assert_refused(prefix, target(kinds.SGD()), "'Adam'|velocities")
    assert_refused(prefix, {"optimizer": kinds.Adam()}, "add the model")
    as_file = {"sources": {"model": ""}}
    assert_refused(file, target(kinds.Adam(), 1), "dense/vars/0 was frozen", **as_file)
    assert_refused(file, target(kinds.AdamW()), "saved from a 'Adam'", **as_file)
    assert_refused(file, target(kinds.Adam(schedule)), "was a number", **as_file)
    assert_refused(file, new_run(library), r"the file has \d+ of its variables", **as_file)


def test_another_class_with_the_same_slots_is_known_by_its_name(tmp_path):
    run = trained(new_run(keras))
    other = new_run(keras, optimizer=keras.optimizers.AdamW())
    assert_refused(by_tf_train(run, tmp_path), other, "saved from a 'Adam'")
    file = by_keras(run, tmp_path, "model.weights.h5")
    assert_refused(file, other, "saved from a 'Adam'", sources={"model": ""})


def test_what_tf_keras_leaves_out_of_its_files_is_named(tmp_path):
    run, other = (new_run(tf_keras, optimizer=tf_keras.optimizers.Nadam()) for _ in "12")
    file = by_keras(trained(run), tmp_path)
    with pytest.warns(relume.InexactWarning, match="position|lacks u_product|Nadam") as warned:
        relume.restore(file, other, sources={"model": ""})
    assert len(warned) == 3


def test_slots_that_only_their_order_tells_apart_are_checked_by_name(tmp_path):
    class Mine(keras.optimizers.Optimizer):
        order = ("fast", "slow")

        def build(self, variables):
            super().build(variables)
            for kind in self.order:
                setattr(self, kind, [])  # tf.train does not see what is added afterwards.
                getattr(self, kind).extend(
                    self.add_variable_from_reference(v, kind) for v in variables
                )

    class Reordered(Mine):
        order = ("slow", "fast")

    run = new_run(keras, optimizer=Mine(0.1))
    run["optimizer"].build(run["model"].trainable_variables)
    run["optimizer"].slow[1].assign(np.arange(4))
    other = relume.restore(
        prefix := by_tf_train(run, tmp_path), new_run(keras, optimizer=Mine(0.1))
    )
    assert bits(other["optimizer"]) == bits(run["optimizer"])
    restore_by_position(prefix, new_run(keras, optimizer=Reordered(0.1)))


def test_a_legacy_optimizer_is_refused_by_name(tmp_path):
    run = trained(new_run(tf_keras, optimizer=tf_keras.optimizers.legacy.Adam()))
    assert_refused(by_tf_train(run, tmp_path), new_run(tf_keras), "legacy")


@LIBRARIES
def test_an_optimizer_that_never_stepped_stays_unbuilt(tmp_path, library):
    run = new_run(library, optimizer=library.optimizers.Adam(0.25))
    for path, sources in (
        (by_tf_train(run, tmp_path), {}),
        (by_keras(run, tmp_path), {"model": ""}),
    ):
        other = relume.restore(path, new_run(library), sources=sources)
        assert bits(*other.values()) == bits(*run.values())
        assert other["optimizer"].learning_rate.numpy() == 0.25


def test_variables_with_one_name_are_bound_by_position_in_tf_keras(tmp_path):
    def make(value):
        weights, optimizer = [tf.Variable(value), tf.Variable(-value)], tf_keras.optimizers.Adam()
        return {"weights": weights, "optimizer": optimizer}

    run, other = make(1.0), make(2.0)
    run["optimizer"].apply_gradients(zip([1.0, 2.0], run["weights"], strict=True))
    prefix = by_tf_train(run, tmp_path)
    with pytest.raises(relume.ContractError, match=r"call optimizer\.build"):
        relume.restore(prefix, other)
    other["optimizer"].build(other["weights"])
    restore_by_position(prefix, other)
    assert bits(other["optimizer"]) == bits(run["optimizer"])


def test_layers_that_keras_hid_in_a_list_come_through_the_optimizer(tmp_path):
    def make(library):
        return subclassed(library, list)

    run, other = trained(new_run(keras, make)), new_run(keras, make)
    restore_by_position(prefix := by_tf_train(run, tmp_path), other)
    restore_by_position(prefix, alone := {"model": make(keras)})
    assert bits(alone["model"]) == bits(run["model"])
    assert_goes_on_alike(run, other)
    alone["model"].blocks[0].trainable = False
    assert_refused(prefix, alone, "freeze the model as it was saved")


@pytest.mark.parametrize("is_frozen", [False, True])
def test_keep_and_sources_name_hidden_layers_by_their_own_paths(tmp_path, is_frozen):
    run, model = trained(new_run(keras, lambda _: subclassed(keras, list))), subclassed(keras, list)
    prefix, before = by_tf_train(run, tmp_path), bits(*model.blocks)
    model.blocks[0].trainable = not is_frozen
    relume.restore(prefix, {"model": model}, keep=["model/blocks"])
    assert bits(*model.blocks) == before and bits(model._head) == bits(run["model"]._head)

    places = {id(weight): place for place, weight in enumerate(run["model"].trainable_variables)}
    swapped = {
        f"model/blocks/{index}/{v.name}": f"optimizer/_trainable_variables/{places[id(v)]}"
        for index, block in enumerate(reversed(run["model"].blocks))
        for v in block.weights
    }
    for sources in (swapped, lambda path, saved: swapped.get(path)):
        relume.restore(prefix, {"model": model}, sources=sources, unexpected="ignore")
        assert bits(*model.blocks) == bits(*reversed(run["model"].blocks))


def test_hidden_layers_that_are_not_named_still_go_by_position(tmp_path):
    run, model = trained(new_run(keras, lambda _: subclassed(keras, list))), subclassed(keras, list)
    prefix, before = by_tf_train(run, tmp_path), bits(model.blocks[0])
    restore_by_position(prefix, {"net": model}, sources={"net": "model"}, keep=["net/blocks/0"])
    assert bits(model.blocks[0]) == before
    assert bits(model.blocks[1]) == bits(run["model"].blocks[1])


@LIBRARIES
def test_the_optimizer_of_a_compiled_model_is_named_until_it_is_taken(tmp_path, library):
    run, other = trained(new_run(library)), new_run(library)
    run["model"].compile(run["optimizer"], "mse")
    prefix = by_tf_train({"model": run["model"]}, tmp_path)
    with pytest.warns(relume.InexactWarning, match="the file's optimizer is left out"):
        relume.restore(prefix, {"model": other["model"]})
    relume.restore(prefix, other, sources={"optimizer": "model/optimizer"})
    assert_goes_on_alike(run, other)


@LIBRARIES
def test_a_keras_file_brings_its_options_too(tmp_path, library):
    optimizer = library.optimizers.Adam(0.03, beta_1=0.5, amsgrad=True)
    run, other = new_run(library, functional, optimizer), new_run(library, functional)
    run["model"].compile(optimizer, "mse", metrics=["mae"], run_eagerly=True)
    run["model"].train_on_batch(np.eye(4), np.ones((4, 2)))
    run["model"].save(str(file := tmp_path / "model.keras"))
    restore_by_position(file, other, sources={"model": ""})
    run["model"].compile(optimizer, "mse")  # Its metrics are no part of the comparison.
    assert_goes_on_alike(run, other)

    built = new_run(library, functional)
    built["optimizer"].build(built["model"].trainable_variables)
    assert_refused(file, built, "other slots than it is built with", sources={"model": ""})


def test_a_keras_file_brings_its_schedule_to_a_build(tmp_path):
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([0], [0.1, 0.2])
    run = trained(new_run(keras, optimizer=keras.optimizers.Adam(schedule)))
    target = {
        "model": relume.Build(lambda state, saved: sequential(keras)),
        "optimizer": relume.Build(lambda state, saved: keras.optimizers.Adam()),
    }
    with pytest.warns(relume.InexactWarning, match="bound by position"):
        other = relume.restore(by_keras(run, tmp_path), target, sources={"model": ""})
    assert_goes_on_alike(run, other)


def test_optimizers_in_a_models_own_attributes(tmp_path):
    def make():
        model = subclassed(keras)
        model.critic_optimizer = keras.optimizers.Adam()
        model.critic_optimizer.build(model.blocks[1].trainable_variables)
        return model

    model, other, unbuilt = make(), make(), subclassed(keras)
    unbuilt.critic_optimizer = keras.optimizers.Adam()
    model.critic_optimizer.apply(model.blocks[1].get_weights())
    model.save_weights(file := tmp_path / "model.weights.h5")
    with pytest.raises(relume.ContractError, match="critic_optimizer from this file, build it"):
        relume.restore(file, unbuilt)
    restore_by_position(file, other)
    assert bits(other, other.critic_optimizer) == bits(model, model.critic_optimizer)


def test_slots_grow_with_their_weight(tmp_path):
    def make(rows):
        model = keras.Sequential([keras.Input((1,)), keras.layers.Embedding(rows, 2)])
        return {"model": model, "optimizer": keras.optimizers.Adam()}

    run, other = make(3), make(5)
    run["optimizer"].apply([tf.ones((3, 2))], run["model"].trainable_variables)
    relume.restore(by_tf_train(run, tmp_path), other, grow=["**/embeddings"])
    saved, grown = (each["optimizer"].variables[2].numpy() for each in (run, other))
    assert saved.all() and np.array_equal(grown, np.pad(saved, [(0, 2), (0, 0)]))


@pytest.mark.parametrize("start", [iter, tf.data.Dataset.as_numpy_iterator])
def test_an_iterator_goes_on(tmp_path, start):
    data = tf.data.Dataset.range(9).shuffle(4, seed=1)
    iterator = start(data)
    next(iterator), next(iterator)
    prefix = by_tf_train({"data": iterator, "w": tf.Variable(1)}, tmp_path)
    other = relume.restore(prefix, {"data": start(data)})["data"]
    assert [*map(int, other)] == [*map(int, iterator)]
    with pytest.raises(relume.ContractError, match="not the position"):
        relume.restore(prefix, {"data": start(data)}, sources={"data": "w"})


def test_an_iterator_that_holds_graphs_needs_trust(tmp_path):
    data = tf.data.Dataset.range(6).window(2).shuffle(2, seed=1).flat_map(lambda window: window)
    next(iterator := iter(data))
    prefix = by_tf_train({"data": iterator}, tmp_path)
    with pytest.raises(relume.UntrustedError):
        relume.restore(prefix, {"data": iter(data)})
    other = relume.restore(prefix, {"data": iter(data)}, trust=True)["data"]
    assert [*map(int, other)] == [*map(int, iterator)]


@LIBRARIES
def test_a_run_takes_over_a_managers_folder_whole(tmp_path, library):
    def make():
        return new_run(library) | {"data": iter(tf.data.Dataset.range(9))}

    theirs = trained(make())
    next(theirs["data"])
    tf.train.CheckpointManager(tf.train.Checkpoint(**theirs), tmp_path, 2).save(3)
    with relume.Run(tmp_path) as run:
        step, state = run.resume(make())
        run.save(step + 1, state)
        step, state = run.resume(make())
    assert (step, next(state["data"])) == (4, 1)
    assert_goes_on_alike(theirs, state)
