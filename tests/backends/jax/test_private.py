"""These fail when JAX or Flax moves a private part that the backend uses."""

import jax
import numpy as np
from flax import nnx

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
    assert _private.key_algorithm(jax.random.key_dtype("rbg")) == ("rbg", (4,))


def test_array_in():
    ref = jax.new_ref(jax.device_put(np.ones(2, np.float32)))
    assert _private.array_in(ref).unsafe_buffer_pointer() == ref.unsafe_buffer_pointer()


def test_coordination():
    assert _private.coordination() == (None, 0, 1)


def test_nnx_bookkeeping():
    names = vars(nnx.Dict(weight=nnx.Param(1)))
    assert [name for name in names if not _private.is_nnx_bookkeeping(name)] == ["weight"]
