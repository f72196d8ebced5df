"""An Orbax folder in a store reads as it does on a disk."""

import shutil

import fsspec
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts

import relume
from jax_support import assert_same, sharding

GRID = np.random.default_rng(0).random((64, 64), np.float32)


def in_a_store(folder):
    fsspec.filesystem("memory").put(str(folder), str(folder), recursive=True)
    return f"memory:/{folder}"


def write(path, tree, **layout):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**layout)) as checkpointer:
        checkpointer.save(path, tree)


@pytest.mark.parametrize("ocdbt", [True, False])
@pytest.mark.parametrize("zarr3", [True, False])
def test_every_layout_reads_and_reshards(path, ocdbt, zarr3):
    tree = {
        "w": jax.device_put(GRID, sharding((2, 2), "x", "y")),
        "arrays": [np.zeros(2), jnp.ones(2, jnp.bfloat16), jnp.array([-2, 3], jnp.int4)],
        "plain": {"n": 3, "a/b": "text", "a b:c": np.arange(3)},
    }
    write(path, tree, use_ocdbt=ocdbt, use_zarr3=zarr3)
    url = in_a_store(path)
    assert_same(relume.load(url), relume.load(path))
    target = {"w": jax.device_put(np.zeros_like(GRID), sharding((8,), None, "x"))}
    assert np.array_equal(relume.restore(url, target, unexpected="ignore")["w"], GRID)


@pytest.mark.parametrize("name", ["aggregate_some", "v0_direct", "v1_composite"])
def test_samples(samples, name):
    folder = samples / "orbax" / name
    assert_same(relume.load(in_a_store(folder)), relume.load(folder))


def test_an_index_of_many_levels(path, tmp_path):
    tree = {f"layer{index}": GRID[index] for index in range(20)}
    write(path, tree)
    config = {"max_decoded_node_bytes": 150, "max_inline_value_bytes": 8}
    source = ts.KvStore.open({"driver": "ocdbt", "base": f"file://{path}/"}).result()
    deep = ts.KvStore.open(
        {"driver": "ocdbt", "base": f"file://{tmp_path}/deep/", "config": config}
    )
    for key in source.list().result():
        deep.result()[key] = source[key]
    assert ts.ocdbt.dump(deep.result().base).result()["versions"][-1]["root_height"] > 1
    shutil.copy(path / "_METADATA", tmp_path / "deep")
    assert_same(relume.load(in_a_store(tmp_path / "deep")), tree)


@pytest.mark.parametrize(
    "damage", [lambda data: None, lambda data: data[: len(data) // 2], lambda data: data[::-1]]
)
@pytest.mark.parametrize("name", ["manifest.ocdbt", "d/*", "ocdbt.process_0/d/*"])
def test_damage_is_a_corrupt_error(path, name, damage):
    write(path, {"w": GRID})
    for file in path.glob(name):
        data = damage(file.read_bytes())
        file.unlink()
        if data:
            file.write_bytes(data)
    with pytest.raises(relume.CorruptError):
        relume.load(in_a_store(path))
