import collections
import dataclasses
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers

import relume
from keras_support import batch, bits, sequential, train


def functional():
    inputs, shared = keras.Input((4,)), layers.Dense(4)
    sequence = layers.Reshape((2, 2))(shared(shared(inputs)) + layers.Dense(4)(inputs))
    attended = layers.MultiHeadAttention(1, 2, dropout=0.2)(sequence, sequence)
    return keras.Model(inputs, sequential()(layers.LSTM(4, dropout=0.2)(attended)))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.grid = [[layers.Dense(4), layers.Dense(4)], [layers.Dense(4)]]
        self.heads = {"main": sequential()}
        self.seeds = keras.random.SeedGenerator()
        self.add_weight(shape=(2,), initializer="random_normal", trainable=False)
        self.add_weight(shape=(3,), initializer="random_normal", trainable=False, name="level")
        self(batch(0)[0])

    def call(self, x):
        for layer in (*self.grid[0], *self.grid[1]):
            x = layer(x)
        return self.heads["main"](x + keras.random.normal((4,), seed=self.seeds))


@pytest.mark.parametrize("make", [sequential, functional, Subclassed])
def test_a_rebuilt_model_gets_every_variable_and_seed(path, make):
    model, other = make(), make()
    model(batch(0)[0], training=True)
    relume.save(path, {"model": model})
    assert relume.restore(path, {"model": other})["model"] is other
    assert bits(other) == bits(model)
    x = batch(1)[0]
    assert np.array_equal(other(x, training=True), model(x, training=True))


def test_ids_and_roles(path):
    relume.save(path, {"model": sequential(frozen=[0])})
    found = {name: (leaf.role, leaf.trainable) for name, leaf in relume.open(path).leaves.items()}
    assert len(found) == 11
    assert found["model/layers/0/kernel"] == ("parameter", False)
    assert found["model/layers/1/kernel"] == ("parameter", True)
    assert found["model/layers/2/moving_mean"] == ("buffer", False)
    assert found["model/layers/3/seed_generator/state"] == ("buffer", False)


def test_omit_leaves_out_frozen_kernels_but_not_statistics(path):
    relume.save(path, {"model": sequential(frozen=[0, 2])}, omit=["model"])
    omitted = {name for name, leaf in relume.open(path).leaves.items() if leaf.omitted}
    assert omitted == {
        f"model/layers/{name}" for name in ["0/kernel", "0/bias", "2/gamma", "2/beta"]
    }


def test_other_frozen_layers_are_refused_or_matched_by_id(path):
    model, other = sequential(frozen=[0]), sequential(frozen=[1])
    relume.save(path, {"model": model})
    before = bits(other)
    with pytest.raises(relume.ContractError, match=r"trainable now.*layers/0/kernel"):
        relume.restore(path, {"model": other})
    assert bits(other) == before
    relume.restore(path, {"model": other}, check_trainable=False)
    assert bits(other) == bits(model)


@pytest.mark.parametrize("names", [("a", "b"), (None, None)])
def test_an_id_does_not_depend_on_which_weight_was_made_trainable(path, names):
    def make(first):
        layer = keras.Layer()
        pairs = zip(names, (first, not first), strict=True)
        made = [layer.add_weight(shape=(2,), name=name, trainable=flag) for name, flag in pairs]
        return layer, made

    (layer, saved), (other, restored) = make(True), make(False)
    relume.save(path, {"layer": layer})
    relume.restore(path, {"layer": other}, check_trainable=False)
    assert np.array_equal(np.stack(restored), np.stack(saved))


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_an_unbuilt_model_is_refused(path, library):
    relume.save(path, {"model": keras.Sequential([keras.Input((4,)), layers.Dense(2)])})
    with pytest.raises(relume.ContractError, match="not built"):
        relume.restore(path, {"model": library.Sequential([library.layers.Dense(2)])})


def test_a_set_of_layers_is_refused(path):
    layer = keras.Layer()
    layer.parts = {layers.Dense(1), layers.Dense(1)}
    with pytest.raises(relume.UnsupportedError, match="no stable order"):
        relume.save(path, {"layer": layer})


def test_leaving_out_a_compiled_models_optimizer_warns(tmp_path, recwarn):
    model = sequential()
    model.compile("adam", "mse")
    relume.save(tmp_path / "unused", {"model": model})
    train(model, model.optimizer, [0])
    recwarn.clear()
    relume.save(tmp_path / "both", {"model": model, "more": [model.optimizer]})
    assert not recwarn.list
    with pytest.warns(UserWarning, match=r"add model\.optimizer to the state"):
        relume.save(tmp_path / "alone", {"model": model})


def test_a_layer_that_saves_itself_warns(path):
    class Counting(keras.Layer):
        def save_own_variables(self, store):
            store["calls"] = 3

    with pytest.warns(UserWarning, match=r"Counting\.save_own_variables is not called"):
        relume.save(path, {"layer": Counting()})


def test_what_preprocessing_layers_learn(path):
    def make():
        numeric = {"scale": layers.Normalization(), "bins": layers.Discretization(num_bins=3)}
        numeric["scale"].build((None, 4))
        return numeric | {"words": layers.TextVectorization(), "ids": layers.IntegerLookup()}

    data = {"scale": batch(0)[0], "bins": batch(0)[0], "words": ["b a", "b c"], "ids": [7, 9, 9]}
    state = make()
    for name, layer in state.items():
        layer.adapt(np.array(data[name]) if name == "ids" else data[name])
    relume.save(path, state)
    for name, layer in relume.restore(path, make()).items():
        assert np.array_equal(layer(data[name]), state[name](data[name])), name


def test_a_module_with_ties_cycles_and_resources(path):
    def make(seed):
        module = tf.Module()
        module.weight = module.tied = tf.Variable([float(seed)])
        module.parts = {"dense": layers.Dense(1), "inner": [tf.Module()]}
        module.parts["dense"].build((None, 2))
        module.parts["inner"][0].parent = module
        module.parts["inner"][0].count = tf.Variable(seed, trainable=False)
        module.noise = tf.random.Generator.from_seed(seed)
        module.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
        module.table.insert([f"key{seed}"], tf.constant([seed], tf.int64))
        return module

    module, other = make(1), make(2)
    relume.save(path, {"module": module})
    assert relume.open(path).leaves["module/tied"].tied_to == "module/weight"
    relume.restore(path, {"module": other})
    assert (other.weight.numpy(), other.parts["inner"][0].count.numpy()) == (1, 1)
    assert bits(other.parts["dense"]) == bits(module.parts["dense"])
    assert other.noise.normal(()).numpy() == module.noise.normal(()).numpy()
    assert other.table.lookup(tf.constant(["key1", "key2"])).numpy().tolist() == [1, -1]


def test_a_metric_is_an_item(path):
    metric = keras.metrics.Mean()
    metric.update_state([1.0, 2.0])
    relume.save(path, {"metric": metric})
    assert relume.restore(path, {"metric": keras.metrics.Mean()})["metric"].result() == 1.5


@pytest.mark.parametrize("graph", [False, True])
def test_tf_keras_resumes_exactly(path, graph):
    def make():
        stack = [tf_keras.layers.Dense(4), tf_keras.layers.BatchNormalization()]
        model = tf_keras.Sequential([tf_keras.Input((4,)), *stack, tf_keras.layers.Dense(2)])
        model.layers[0].trainable = False
        model = tf_keras.Model(model.inputs, model.outputs) if graph else model
        model.compile(tf_keras.optimizers.Adam(), "mse", ["mae"], run_eagerly=True)
        return {"model": model, "optimizer": model.optimizer}

    state = make()
    state["model"].fit(*batch(0), epochs=2, verbose=0)
    relume.save(path, state)
    leaves = relume.open(path).leaves
    in_model = [(leaf.role, leaf.trainable) for leaf in leaves.values() if leaf.keys[0] == "model"]
    assert sorted(in_model) == [
        *[("buffer", False)] * 2,
        *[("parameter", False)] * 2,
        *[("parameter", True)] * 4,
    ]
    other = relume.restore(path, make())
    for run in (state, other):
        train(*run.values(), [2, 3])
    assert bits(*other.values()) == bits(*state.values())


@dataclasses.dataclass(slots=True)
class Block:
    held: object


@pytest.mark.parametrize(
    ("hold", "key"),
    [
        (lambda held: collections.deque([held]), "0"),
        (lambda held: collections.UserList([held]), "0"),
        (lambda held: collections.UserDict(held=held), "held"),
        (lambda held: types.SimpleNamespace(held=held), "held"),
        (Block, "held"),
    ],
)
@pytest.mark.parametrize("owner", [tf.Module, keras.layers.Layer])
def test_variables_in_containers_that_the_framework_does_not_track(path, owner, hold, key):
    model, variable = owner(), tf.Variable(1.0)
    model.block = hold(variable)
    relume.save(path, {"model": model})
    assert list(relume.open(path).leaves) == [f"model/block/{key}"]
    variable.assign(2.0)
    relume.restore(path, {"model": model})
    assert variable.numpy() == 1
