import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from flax.training.train_state import TrainState

import relume
from exact_trees import assert_exact
from jax_support import assert_same, sharding

GRID = np.arange(192, dtype=np.float32).reshape(8, 8, 3)


def test_it_reads_what_flax_reads(path):
    tree = {
        "arrays": {"grid": GRID, "half": jnp.ones(3, jnp.bfloat16), "none": np.ones((0, 2))},
        "scalars": [np.float32(1.5), np.asarray(2), 1j, "text", b"\x00", None, 2**40, {}],
    }
    path.write_bytes(data := serialization.to_bytes(tree))
    assert relume.open(path).format == "flax"
    assert_same(relume.load(path), serialization.msgpack_restore(data))
    path.write_bytes(serialization.to_bytes(GRID))
    assert_same(relume.load(path), GRID)


def test_a_train_state_restores(path):
    def make(value):
        params = {"dense": {"kernel": jnp.full((2, 2), value, float)}}
        return TrainState.create(apply_fn=len, params=params, tx=optax.adamw(0.1))

    state = make(1).apply_gradients(grads=make(2).params)
    path.write_bytes(serialization.to_bytes(state))
    assert_same(relume.restore(path, make(0)), state)


@pytest.mark.parametrize("spec", [("x",), (None, "x"), ()])
def test_boxes_of_a_chunked_array(path, monkeypatch, spec):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 100)
    path.write_bytes(serialization.to_bytes({"w": GRID}))
    target = jax.ShapeDtypeStruct(GRID.shape, GRID.dtype, sharding=sharding((4,), *spec))
    assert_same(relume.restore(path, {"w": target}), {"w": GRID})


def test_a_file_cut_short_is_corrupt_even_once_open(path):
    path.write_bytes(data := serialization.to_bytes({"w": np.ones(100_000)}))
    checkpoint = relume.open(path)
    path.write_bytes(data[:-1])
    for read in (checkpoint.read, lambda: relume.open(path)):
        with pytest.raises(relume.CorruptError, match="cut short"):
            read()


def test_any_damage_to_the_structure_is_refused_or_harmless(path):
    data = serialization.to_bytes({"w": np.ones((2, 1), np.int8), "n": np.int8(1), "c": 1j})
    refused = 0
    for bit in range(8 * len(data)):
        damaged = bytearray(data)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        try:
            relume.load(path)
        except relume.Error:
            refused += 1
    assert refused > 4 * len(data)


def test_arrays_of_text_and_dates_are_no_damage(path):
    tree = {
        "bytes": np.array([b"abc"]),
        "days": np.ones(1, "M8[D]"),
        "names": np.array(["é", "ab"]),
    }
    path.write_bytes(serialization.to_bytes(tree))
    assert_exact(relume.load(path), tree)
