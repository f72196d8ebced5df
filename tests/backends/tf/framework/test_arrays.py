import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import relume
from relume.plugin import Box, describe

DTYPES = ["bool", "uint8", "uint16", "int64", "float16", "float64", "complex64", "bfloat16"]
LARGE = (1100, 1000)


def noise(shape, dtype):
    dtype = np.dtype(dtype)
    raw = np.random.default_rng(0).integers(
        2 if dtype.kind == "b" else 256, size=int(np.prod(shape)) * dtype.itemsize, dtype=np.uint8
    )
    return raw.view(dtype).reshape(shape)


@pytest.mark.parametrize("make", [tf.constant, tf.Variable])
@pytest.mark.parametrize("dtype", [*DTYPES, ml_dtypes.float8_e5m2])
def test_every_bit_comes_back(path, make, dtype):
    values = [noise(shape, dtype) for shape in [(), (0, 3), (2, 3), LARGE]]
    relume.save(path, [make(value) for value in values])
    target = [make(np.zeros_like(value)) for value in values]
    before = list(target)
    for old, new, value in zip(before, relume.restore(path, target), values, strict=True):
        assert (new is old) == (make is tf.Variable)
        assert (new.dtype, new.shape, new.device) == (old.dtype, old.shape, old.device)
        assert new.numpy().tobytes() == value.tobytes()


@pytest.mark.parametrize("shape", [(3,), LARGE])
@pytest.mark.parametrize("sparse", [False, True])
def test_what_shares_a_variables_memory_is_not_changed(path, shape, sparse):
    relume.save(path, {"a": np.ones(shape, "f4"), "b": np.full(shape, 2, "f4")})
    initial = tf.zeros(shape)
    a, b, bystander = tf.Variable(initial), tf.Variable(initial), tf.Variable(initial)
    if sparse:
        tf.gather(a, [0])
    read, view = a.read_value(), np.asarray(b.read_value())
    relume.restore(path, {"a": a, "b": b})
    assert (a.numpy() == 1).all() and (b.numpy() == 2).all()
    assert not any(np.any(other) for other in (initial, bystander.numpy(), read, view))


def test_a_large_variable_is_read_and_filled_where_it_is(path):
    variable = tf.Variable(tf.ones((4000, 1000)))
    tf.gather(variable, [0])
    array, whole = describe(variable), Box.whole((4000, 1000))
    address = array.get(whole).ctypes.data
    held = array.get(whole)
    assert held.ctypes.data == array.get(whole).ctypes.data == address
    del held
    relume.save(path, {"v": variable})
    tracemalloc.start()
    try:
        assert array.buffer(whole).ctypes.data == address
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("make", [tf.constant, tf.Variable])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.float8_e5m2])
def test_a_cast_must_be_asked_for_and_may_arrive_in_parts(path, make, dtype):
    values = (np.arange(4_200_000) % 5).astype(np.float64).reshape(-1, 1000)
    relume.save(path, {"v": values})
    target = {"v": make(np.zeros(values.shape, dtype))}
    with pytest.raises(relume.ContractError, match="cast=True"):
        relume.restore(path, target)
    restored = relume.restore(path, target, cast=True)["v"]
    assert np.asarray(restored).tobytes() == values.astype(dtype).tobytes()


def test_one_variable_under_two_names_is_stored_once(path):
    variable = tf.Variable([1.0])
    relume.save(path, {"a": variable, "b": variable, "c": tf.Variable([1.0], trainable=False)})
    leaves = relume.open(path).leaves
    assert [(leaf.tied_to, leaf.trainable) for leaf in leaves.values()] == [
        (None, True),
        ("a", True),
        (None, False),
    ]


def test_a_tensor_comes_back_where_the_target_has_none(path):
    relume.save(path, {"t": tf.constant([1, 2], tf.int64)})
    restored = relume.restore(path, {"t": None})["t"]
    assert isinstance(restored, tf.Tensor) and restored.numpy().tolist() == [1, 2]


def test_text_sparse_and_ragged_values(path):
    def state(words, rows):
        ragged = tf.ragged.constant(rows)
        text = {"tensor": tf.constant([words]), "variable": tf.Variable(words[0])}
        return text | {"ragged": ragged, "sparse": ragged.to_sparse()}

    relume.save(path, state(["a\0", "é"], [[1, 2], [], [3]]))
    restored = relume.restore(path, state(["", ""], [[9]]))
    assert restored["tensor"].numpy().tolist() == [[b"a\0", "é".encode()]]
    assert restored["variable"].numpy() == b"a\0"
    assert restored["ragged"].to_list() == [[1, 2], [], [3]]
    assert tf.sparse.to_dense(restored["sparse"]).numpy().tolist() == [[1, 2], [0, 0], [3, 0]]
