import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, PartitionSpec

import relume
from jax_support import assert_same, round_trip, sharding
from relume.plugin import capture

GRID = np.arange(64, dtype=np.float32).reshape(8, 8)
SHARDINGS = {
    "one device": lambda: jax.sharding.SingleDeviceSharding(jax.devices()[5]),
    "replicated": lambda: sharding((8,)),
    "rows": lambda: sharding((8,), "x"),
    "half replicated": lambda: sharding((2, 2), None, "y"),
    "explicit blocks": lambda: sharding((4, 2), "x", "y", kind=AxisType.Explicit),
    "host memory": lambda: sharding((4,), "x", memory_kind="pinned_host"),
}


def abstract(array):
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)


@pytest.mark.parametrize("saved", SHARDINGS)
def test_any_sharding_restores_onto_any_other(path, saved):
    relume.save(path, {"w": jax.device_put(GRID, SHARDINGS[saved]())})
    for make in SHARDINGS.values():
        target = jax.device_put(0 * GRID, make())
        for form in (target, abstract(target)):
            found = relume.restore(path, {"w": form})["w"]
            assert_same(found, GRID)
            assert (found.sharding, found.committed) == (target.sharding, True)
            assert jax.typeof(found) == jax.typeof(target)
            for shard in found.addressable_shards:
                assert_same(shard.data, GRID[shard.index])


def test_replicas_are_written_once(path):
    relume.save(path, {"w": jax.device_put(GRID, sharding((2, 4), "x"))})
    assert relume.open(path).leaves["w"].shards == 2


@pytest.mark.parametrize("shape", [(), (0, 3), (5,)])
def test_every_dtype(path, shape):
    names = (
        "bool int4 uint4 int8 uint16 int32 float16 bfloat16 float8_e4m3fn float4_e2m1fn complex64"
    )
    values = np.arange(1, np.prod(shape) + 1).reshape(shape)
    state = {name: jax.device_put(values.astype(jnp.dtype(name))) for name in names.split()}
    assert_same(round_trip(path, state, jax.tree.map(abstract, state)), state)


def test_an_uncommitted_array_still_joins_a_sharded_computation(path):
    state = {"w": jax.device_put(GRID, sharding((8,), "x")), "scale": jnp.asarray(2.0)}
    for scale in (jnp.asarray(0.0), jax.eval_shape(lambda: jnp.asarray(0.0)), 0.0, None):
        found = round_trip(path, state, {"w": state["w"], "scale": scale})
        assert (found["scale"].committed, found["scale"].weak_type) == (False, True)
        assert_same(jax.jit(jnp.multiply)(found["w"], found["scale"]), 2 * GRID)


def test_each_leaf_has_its_own_device(path):
    target = [jax.device_put(0 * GRID, device) for device in jax.devices()[2:4]]
    with jax.default_device(jax.devices()[6]):
        target.append(jax.ShapeDtypeStruct((8, 8), np.float32))
        found = round_trip(path, [GRID, GRID + 1, GRID + 2], target)
    assert [array.device.id for array in found] == [2, 3, 6]


def test_a_custom_layout_is_kept(path):
    columns = Format(Layout((1, 0)), SHARDINGS["one device"]())
    saved = jax.device_put(GRID, columns)
    for target in (saved, jax.ShapeDtypeStruct((8, 8), np.float32, sharding=columns)):
        found = round_trip(path, saved, target)
        assert found.format.layout.major_to_minor == (1, 0)
        assert_same(found, GRID)


def test_a_target_from_eval_shape_takes_the_current_mesh(path):
    rows = sharding((8,), "x", kind=AxisType.Explicit)
    with jax.set_mesh(rows.mesh):
        target = jax.eval_shape(lambda: {"w": jnp.zeros((8, 8), out_sharding=PartitionSpec("x"))})
        found = round_trip(path, {"w": GRID}, target)["w"]
    assert found.sharding.is_equivalent_to(rows, 2)
    with pytest.raises(relume.UnsupportedError, match=r"w: .*set_mesh"):
        relume.restore(path, {"w": jax.eval_shape(lambda: found)})


def test_a_sharding_that_does_not_divide_is_refused(path):
    target = jax.ShapeDtypeStruct((6,), np.float32, sharding=sharding((4,), "x"))
    with pytest.raises(relume.ContractError, match=r"w: its sharding does not fit"):
        round_trip(path, {"w": np.ones(6, np.float32)}, {"w": target})


@pytest.mark.parametrize("algorithm", ["threefry2x32", "rbg"])
def test_typed_keys(path, algorithm):
    key = jax.random.key(7, impl=algorithm)
    state = {"one": key, "many": jax.device_put(jax.random.split(key, 8), sharding((4,), "x"))}
    for target in (dict(state), jax.tree.map(abstract, state), dict.fromkeys(state)):
        placed = target["many"] is not None
        found = round_trip(path, state, target)
        assert_same(found, state)
        assert not placed or found["many"].sharding.is_equivalent_to(state["many"].sharding, 1)
    assert_same(relume.load(path)["one"], jax.random.key_data(key))


def test_a_key_of_another_algorithm_is_refused(path):
    with pytest.raises(relume.ContractError, match=r"'rbg'.*'unsafe_rbg'"):
        round_trip(path, jax.random.key(0, impl="rbg"), jax.random.key(0, impl="unsafe_rbg"))


def test_64_bit_values_are_never_truncated(path):
    # JAX 0.7 has it among the experiments.
    with jax.enable_x64() if hasattr(jax, "enable_x64") else jax.experimental.enable_x64():
        state = {"n": jnp.asarray([2**40])}
        assert_same(round_trip(path, state, {"n": None}), state)
    narrow = jnp.zeros(1, jnp.int32)
    for target, cast, message in [
        (None, False, "jax_enable_x64"),
        (jax.ShapeDtypeStruct((1,), np.int64), False, "jax_enable_x64"),
        (narrow, "saved", "jax_enable_x64"),
        (narrow, False, "cast=True"),
        (narrow, True, "do not fit"),
    ]:
        with pytest.raises(relume.ContractError, match=message):
            relume.restore(path, {"n": target}, cast=cast)


def test_cast_saved_keeps_the_placement(path):
    target = jax.device_put(GRID, sharding((4,), "x"))
    found = round_trip(path, GRID.astype(jnp.bfloat16), target, cast="saved")
    assert (found.dtype, found.sharding) == (jnp.bfloat16, target.sharding)


def test_donate_frees_what_is_replaced_and_never_what_is_kept(path):
    twice, kept, key = jnp.zeros(3), jnp.zeros(3), jax.random.key(0)
    target = {"a": twice, "b": twice, "c": kept, "kept": kept, "key": key}
    state = {name: jnp.full(3, index, float) for index, name in enumerate("abc")}
    state["key"] = jax.random.key(1)
    found = round_trip(path, state, target, keep=["kept"], donate=True)
    assert_same(found, state | {"kept": np.zeros(3, np.float32)})
    assert (twice.is_deleted(), key.is_deleted(), kept.is_deleted()) == (True, True, False)


def test_donate_spares_a_kept_array_that_shares_its_buffer(path):
    kept = jnp.ones(3)
    target = {"w": jax.device_put(kept, kept.sharding), "kept": kept}
    found = round_trip(path, {"w": jnp.zeros(3)}, target, keep=["kept"], donate=True)
    assert_same(found["kept"], np.ones(3, np.float32))


def test_donate_spares_restored_arrays_that_a_build_aliases(path):
    state = {"params": {"w": jnp.ones(3)}, "ema": {"w": jnp.full(3, 2.0, float)}}
    target = {"params": {"w": jnp.zeros(3)}, "ema": relume.Build(lambda s, _: dict(s["params"]))}
    assert_same(round_trip(path, state, target, donate=True), state)


def test_saved_and_restored_arrays_can_be_donated_to_a_step(path):
    step = jax.jit(lambda w: w + 1, donate_argnums=0)
    saved = jax.device_put(GRID, sharding((8,))) + 0
    found = round_trip(path, saved, abstract(saved))
    for array in (saved, found):
        for shard in step(array).addressable_shards:
            assert_same(shard.data, GRID + 1)
        assert array.is_deleted()


def test_a_deleted_array_cannot_be_saved_but_is_a_target(path):
    state = {"w": jax.device_put(GRID, sharding((4,), "x")), "key": jax.random.key(3)}
    relume.save(path, state)
    for name, array in state.items():
        array.delete()
        with pytest.raises(relume.UnsupportedError, match=f"{name} has been deleted, or donated"):
            relume.save(path, {name: array}, overwrite=True)
    found = relume.restore(path, state)
    assert_same(found, {"w": GRID, "key": jax.random.key(3)})
    assert found["w"].sharding == sharding((4,), "x")


def test_what_has_no_values_is_refused(path):
    with pytest.raises(relume.UnsupportedError, match="w is a tracer"):
        jax.jit(lambda w: relume.save(path, {"w": w}))(GRID)
    with pytest.raises(relume.UnsupportedError, match="w has a shape but no values"):
        relume.save(path, {"w": jax.ShapeDtypeStruct((2,), np.float32)})


def test_partial_sums_are_refused(path):
    mesh = sharding((2,), kind=AxisType.Explicit).mesh
    with jax.set_mesh(mesh):
        left, right = (jax.device_put(GRID, jax.P(*spec)) for spec in [(None, "x"), ("x",)])
        partial = jnp.einsum("ij,jk", left, right, out_sharding=jax.P(unreduced={"x"}))
    with pytest.raises(relume.UnsupportedError, match=r"w: .*unreduced"):
        relume.save(path, {"w": partial})


def test_a_ref_is_filled_in_place_and_tied(path):
    saved, target = jax.new_ref(jnp.arange(3.0)), jax.new_ref(jnp.zeros(3))
    found = round_trip(path, {"a": saved, "b": saved}, {"a": target, "b": target})
    assert found["a"] is found["b"] is target
    assert_same(target[...], saved[...])
    assert relume.open(path).leaves["b"].tied_to == "a"


def test_saving_reads_cpu_memory_without_a_copy():
    array = jnp.ones(1024, jnp.bfloat16)
    leaf = capture({"w": array}).record.leaves["w"]
    assert leaf.read().ctypes.data == array.unsafe_buffer_pointer()


def test_a_large_shard_is_cast_in_parts(path):
    saved = np.arange(3000 * 2048, dtype=np.int32).reshape(3000, 2048)
    relume.save(path, saved)
    found = relume.restore(path, jax.ShapeDtypeStruct(saved.shape, np.float32), cast=True)
    assert np.array_equal(found, saved)
