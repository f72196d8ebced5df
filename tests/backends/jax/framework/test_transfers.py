"""What JAX's arrays do on an accelerator, shown on CPU devices that are taken for one.

`make gpu` runs those marked `gpu` on a real one.
"""

import gc
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import relume
from relume.plugin import Box, capture, describe


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr("relume_jax._framework.transfers.is_host", lambda device: False)


def sharded(values):
    devices = jax.devices()[:2]
    mesh = jax.make_mesh((len(devices),), ("x",), devices=devices)
    return jax.device_put(values, NamedSharding(mesh, PartitionSpec("x")))


def fingerprint(value):
    snapshot = capture({"w": value}, trainable=[], omit=["w"])
    return snapshot.record.leaves["w"].fingerprint


def save_in_background(path, state):
    with relume.Run(path) as run:
        run.save(1, state)


@pytest.mark.gpu
@pytest.mark.parametrize("place", [jnp.asarray, sharded])
@pytest.mark.parametrize("save", [relume.save, save_in_background])
def test_a_save_leaves_no_host_copy_on_the_array(path, place, save):
    values = np.arange(1 << 20).astype(jnp.int4)
    array = place(values)
    save(path.with_name("first"), {"w": place(values)})
    tracemalloc.start()
    try:
        save(path, {"w": array})
        gc.collect()
        left, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert left < values.nbytes // 4
    saved = relume.load(path if save is relume.save else path / "step-1")["w"]
    assert saved.tobytes() == np.asarray(array).tobytes()


def test_a_shard_that_is_read_in_parts_crosses_once(accelerator, monkeypatch):
    array, crossings = describe(jnp.arange(8)), []
    make = jax.make_array_from_single_device_arrays
    monkeypatch.setattr(jax, make.__name__, lambda *args: crossings.append(1) or make(*args))
    parts = [array.get(box) for box in array.boxes[0].split(3)]
    assert np.concatenate(parts).tolist() == [*range(8)] and len(crossings) == 1


@pytest.mark.gpu
def test_a_started_copy_is_whole_after_its_wait(accelerator):
    values = np.arange(24, dtype=np.float32).reshape(4, 6)
    box, out = Box((2, 1), (2, 3)), np.zeros((2, 3), np.float32)
    describe(sharded(values)).start_copy(box, out)()
    assert np.array_equal(out, values[box.slices()])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int8", "bool", "complex64", "int4"])
def test_a_device_takes_the_same_fingerprint_as_the_host(accelerator, dtype):
    values = np.random.default_rng(0).normal(0, 50, (4, 3, 5)).astype(jnp.dtype(dtype))
    array = sharded(values)
    with jax.set_mesh(array.sharding.mesh):
        assert fingerprint(array) == fingerprint(np.asarray(array))
    is_taken = describe(array).start_fingerprint(Box((0, 0, 0), (1, 1, 1))) is not None
    assert is_taken == (dtype in ("bfloat16", "float32", "int8"))


def test_a_scalar_has_its_fingerprint_on_a_device(accelerator):
    assert fingerprint(jnp.float32(-2.5)) == fingerprint(np.array(-2.5, np.float32))


@pytest.mark.gpu
def test_a_background_save_is_safe_from_the_next_steps_donation(accelerator, path):
    step, state = jax.jit(lambda x: x + 1, donate_argnums=0), sharded(np.zeros(1 << 16, "f4"))
    with relume.Run(path) as run:
        for number in (1, 2):
            run.save(number, {"w": (state := step(state))})
        step(state)
    for number in (1, 2):
        assert (relume.load(path / f"step-{number}")["w"] == number).all()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_lent_memory_outlives_donation(dtype):
    value = jnp.ones(1 << 12, dtype) + 1
    array = describe(value)
    assert array.lends_memory and array.constant_source is value
    lent = array.get(array.boxes[0])
    jax.jit(lambda x: x * 0, donate_argnums=0)(value).block_until_ready()
    assert (lent == 2).all()


def test_a_ref_is_neither_constant_nor_lent():
    array = describe(jax.new_ref(jnp.ones(3)))
    assert array.constant_source is None and not array.lends_memory
