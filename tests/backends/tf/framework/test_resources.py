import itertools
import warnings

import keras
import pytest
import tensorflow as tf

import relume
from relume_tf import _private


def shuffled(seed=1):
    passes = tf.data.Dataset.range(12).shuffle(12, seed).repeat(3)
    return passes.map(lambda x: x * 2).batch(2).prefetch(2)


def rest(iterator):
    return [[int(x) for x in batch] for batch in iterator]


@pytest.mark.parametrize("iterate", [iter, lambda dataset: dataset.as_numpy_iterator()])
def test_an_iterator_gives_the_same_remaining_batches(path, iterate):
    iterator = iterate(shuffled())
    rest(itertools.islice(iterator, 8))
    relume.save(path, {"data": iterator})
    assert rest(relume.restore(path, {"data": iterate(shuffled())})["data"]) == rest(iterator)


def test_a_shuffle_that_cannot_be_repeated_warns(tmp_path):
    tf.random.set_seed(None)
    with warnings.catch_warnings(action="error", category=UserWarning):
        relume.save(tmp_path / "seeded", {"data": iter(shuffled())})
        relume.restore(tmp_path / "seeded", {"data": iter(shuffled())})
    with pytest.warns(UserWarning, match="fixed seed"):
        relume.restore(tmp_path / "seeded", {"data": iter(shuffled(2))})
    with pytest.warns(UserWarning, match="fixed seed"):
        relume.save(tmp_path / "unseeded", {"data": iter(shuffled(None))})


@pytest.mark.filterwarnings("ignore:.*fixed seed")
def test_iterators_that_cannot_be_saved_or_do_not_fit(path):
    generated = tf.data.Dataset.from_generator(lambda: [1], tf.int32)
    stateful = tf.data.Dataset.range(3).map(lambda x: tf.random.uniform(()))
    for dataset in (generated, stateful):
        with pytest.raises(relume.UnsupportedError, match="data: TensorFlow cannot save"):
            relume.save(path, {"data": iter(dataset)})
    relume.save(path, {"data": iter(shuffled())})
    for dataset in (tf.data.Dataset.range(3), tf.data.Dataset.range(3).batch(2)):
        with pytest.raises(relume.ContractError, match="same pipeline"):
            relume.restore(path, {"data": iter(dataset)})


def test_graphs_in_an_iterators_buffer_need_trust(path):
    def windows():
        dataset = tf.data.Dataset.range(8).map(lambda x: tf.data.Dataset.from_tensors([x]))
        return iter(dataset.shuffle(4, 1).flat_map(lambda inner: inner))

    iterator = windows()
    next(iterator)
    relume.save(path, {"data": iterator})
    with pytest.raises(relume.UntrustedError):
        relume.restore(path, {"data": windows()})
    assert rest(relume.restore(path, {"data": windows()}, trust=True)["data"]) == rest(iterator)


def test_a_generator_must_have_the_same_algorithm(path):
    relume.save(path, {"noise": tf.random.Generator.from_seed(1, "philox")})
    with pytest.raises(relume.ContractError, match="algorithm"):
        relume.restore(path, {"noise": tf.random.Generator.from_seed(1, "threefry")})


@pytest.mark.parametrize("used", [False, True])
def test_the_global_generators(path, used):
    def draw():
        return float(tf.random.get_global_generator().normal(())), float(keras.random.normal(()))

    tf.random.get_global_generator()
    _private.set_global_seed_generator(None)
    if used:
        draw()
    relume.save(path, {"rng": relume.RNG()})
    assert (_private.global_seed_generator() is not None) == used
    expected = draw()
    for _ in range(2):
        relume.restore(path, {"rng": relume.RNG()})
        assert draw() == expected
        tf.random.set_global_generator(None)
        _private.set_global_seed_generator(None)
