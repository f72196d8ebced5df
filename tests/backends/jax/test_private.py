"""These fail when JAX or Flax moves a private part that the backend uses."""

from collections import namedtuple

import jax
import numpy as np
from flax import nnx
from flax.training.train_state import TrainState

from jax_support import assert_same, sharding
from relume_jax import _private


def test_assemble_and_shards_of():
    rows = sharding((2,), "x")
    shards = [np.full(1, value, np.float32) for value in (1, 2)]
    options = {"weak": True, "committed": True}
    array = _private.assemble((2,), shards[0].dtype, rows, shards, jax.devices()[:2], **options)
    assert (array.weak_type, array.sharding, array.tolist()) == (True, rows, [1, 2])
    assert_same([*_private.shards_of(array)], shards)
    array.delete()
    assert not _private.shards_of(array)


def test_default_sharding():
    with jax.default_device(device := jax.devices()[3]):
        assert _private.default_sharding().device_set == {device}


def test_key_algorithm():
    key = jax.random.key(3, impl="rbg")
    assert _private.key_algorithm(key.dtype) == ("rbg", (4,))
    assert _private.key_dtype("rbg") == key.dtype
    assert_same(_private.wrap_key(jax.random.key_data(key), key.dtype), key)


def test_current_mesh():
    with jax.set_mesh(mesh := sharding((2,), "x").mesh):
        assert _private.current_mesh() == mesh


def test_is_tree_node():
    nodes = [dict, type(None), namedtuple("Pair", "a b"), nnx.Linear, TrainState]
    assert all(map(_private.is_tree_node, nodes))
    assert not any(map(_private.is_tree_node, [set, np.ndarray, type("Own", (tuple,), {})]))


def test_array_in():
    ref = jax.new_ref(jax.device_put(np.ones(2, np.float32)))
    assert _private.array_in(ref).unsafe_buffer_pointer() == ref.unsafe_buffer_pointer()


def test_coordination():
    assert _private.coordination() == (None, 0, 1)


def test_nnx_bookkeeping():
    names = vars(nnx.Dict(weight=nnx.Param(1)))
    assert [name for name in names if not _private.is_nnx_bookkeeping(name)] == ["weight"]
