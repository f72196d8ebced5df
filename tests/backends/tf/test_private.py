"""Each of these fails when a release of TensorFlow or Keras moves something that is private."""

import keras
import pytest
import tensorflow as tf
import tf_keras

from relume_tf import _private
from relume_tf._framework.structure import parts_of

LIBRARIES = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])


@LIBRARIES
def test_a_layers_lists(library):
    norm = library.layers.BatchNormalization()
    model = library.Sequential([library.Input((2,)), norm])
    model.trainable = False
    trained, others = _private.own_variables(norm)
    assert [*map(id, trained)] == [id(norm.gamma), id(norm.beta)]
    assert [*map(id, others)] == [id(norm.moving_mean), id(norm.moving_variance)]
    assert norm in _private.own_parts(model)
    assert _private.is_graph(model) and not _private.is_graph(library.Model())


@LIBRARIES
def test_no_bookkeeping_gets_into_the_ids(library):
    inputs = library.Input((1,))
    model = library.Model(inputs, library.Sequential([library.layers.Dense(1)])(inputs))
    model.compile("sgd", "mse", metrics=["mae"], run_eagerly=True)
    model.fit(tf.ones((1, 1)), tf.ones((1, 1)), verbose=0)
    variables = [part.keys for part in parts_of(model) if part.kind.name == "VARIABLE"]
    assert variables == [("layers", 1, "layers", 0, name) for name in ("kernel", "bias")]


@LIBRARIES
def test_an_optimizers_records(library):
    variables = [tf.Variable([1.0]), tf.Variable([2.0])]
    optimizer = library.optimizers.SGD(0.5, momentum=0.5)
    assert _private.positions(optimizer) is None
    optimizer.exclude_from_weight_decay(var_list=variables[:1])
    with _private.building_scope(optimizer):
        optimizer.apply_gradients(zip([tf.ones(1)] * 2, variables, strict=True))
    keys = [_private.key_of(optimizer, variable) for variable in variables]
    assert _private.positions(optimizer) == dict(zip(keys, (0, 1), strict=True))
    assert [_private.is_decayed(optimizer, variable) for variable in variables] == [False, True]
    assert (_private.steps_taken(optimizer), _private.replica_count(optimizer)) == (1, 1)
    assert _private.learning_rate(optimizer).numpy() == 0.5
    assert _private.with_fixed_rate(optimizer).get_config()["momentum"] == 0.5
    assert {*map(id, optimizer.momentums)} < {*map(id, _private.tracked_variables(optimizer))}
    assert optimizer._distribution_strategy is tf.distribute.get_strategy()


def test_globals():
    generator = tf.random.get_global_generator()
    assert _private.global_generator() is generator
    _private.set_global_seed_generator(None)
    keras.random.normal(())
    assert isinstance(_private.global_seed_generator(), keras.random.SeedGenerator)
    assert _private.collective_server() is None
    assert _private.eager_context()._collective_ops_server_def is None
