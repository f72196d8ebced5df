import errno
import resource
import shutil
from collections import OrderedDict

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import relume
from jax_support import assert_same, sharding
from relume_jax._formats.orbax import zarr
from relume_jax._formats.specs import MANIFEST

GRID = np.arange(64, dtype=np.float32).reshape(8, 8)


def test_orbax_opens_it_with_and_without_a_target(path):
    params = {"mlp/~/linear": jax.device_put(GRID, sharding((2, 4), "x", "y"))}
    train = TrainState.create(apply_fn=len, params=params, tx=optax.adam(0.1))
    state = {"train": train, "key": jax.random.key(1, impl="rbg"), "half": jnp.ones(2, "bfloat16")}
    state["narrow"] = jnp.array([-2, 3], jnp.int4)
    relume.save(path, state, format="orbax")
    assert_same(relume.load(path)["narrow"], state["narrow"])
    assert_same(ocp.StandardCheckpointer().restore(path, state), state)

    plain = {"w": [GRID, np.ones((0, 2))], "n": 3, "x": 0.5, "name": "run", "none": None, "e": {}}
    relume.save(other := path.with_name("plain"), plain, format="orbax")
    loaders = [ocp.PyTreeCheckpointer().restore]
    if hasattr(ocp.v1, "load"):  # Orbax 0.11 has none.
        loaders.append(ocp.v1.load)
    for load in loaders:
        found = load(other)
        assert_same(found, plain)
        assert (type(found["n"]), found["e"]) == (int, {})


def test_what_orbax_cannot_hold_comes_back_exactly(path):
    arrays = iter(np.arange(20.0).reshape(20, 1))
    state = {
        "dots": {"a.b": next(arrays), "a": {"b": next(arrays)}, "l.0": next(arrays)},
        "keys": {key: next(arrays) for key in (1, "1", None, "", "..", "a/b", "\ud800", (1, 2))},
        "plain": [b"", b"\x00", 2**100, -0.0, 1j, {1}, range(3), "\ud800", [*range(2000)]],
        "texts": {"a/b": "x", "a": "y", "~": "z", "array": np.array(["t"])},
        "ordered": OrderedDict(z=(), a=[]),
        "empty": np.ones((2, 0), np.int8),
    }
    state["dots"]["l"] = [next(arrays)]
    relume.save(path, state, format="orbax", metadata={"note": 1})
    assert ascii(relume.load(path)) == ascii(state)
    assert relume.open(path).metadata == {"note": 1}
    theirs = ocp.PyTreeCheckpointer().restore(path)
    assert sorted(leaf[0] for leaf in jax.tree.leaves([theirs["dots"], theirs["keys"]])) == [
        *range(12)
    ]


@pytest.mark.parametrize("state", [GRID, 3, {}, None, [GRID], {"a": None}, {"a": "text"}])
def test_any_root(path, state):
    relume.save(path, state, format="orbax")
    assert repr(relume.load(path)) == repr(state)
    ocp.PyTreeCheckpointer().restore(path)


def test_every_dtype_keeps_its_bits(path, monkeypatch):
    monkeypatch.setattr(zarr, "_CHUNK_BYTES", 100)
    monkeypatch.setattr(zarr, "_BATCH_BYTES", 1000)
    kinds = [kind for name, kind in vars(ml_dtypes).items() if name[-1].isdigit() or "8_" in name]
    dtypes = map(np.dtype, [*kinds, "u8", "f2", "f4", "c16", ">f4", ">i2", np.longdouble])
    noise = np.random.default_rng(0).bytes
    state = {}
    for number, dtype in enumerate(dtypes):
        for shape in [(), (9, 14)]:
            data = noise(int(np.prod(shape)) * dtype.itemsize)
            state[f"{number}_{len(shape)}"] = np.frombuffer(data, dtype).reshape(shape).T
    relume.save(path, state, format="orbax")
    assert_same(relume.load(path), state)


def test_ties_omission_and_the_trainable_set_are_kept(path):
    def make(value):
        shared = nnx.Param(jnp.full(2, value, float))
        return nnx.Dict(base=nnx.Param(jnp.ones(2), trainable=False), embed=shared, head=shared)

    relume.save(path, {"model": make(1)}, format="orbax", omit=["model/base"])
    assert_same(relume.restore(path, {"model": make(0)}), {"model": make(1)})
    leaves = relume.open(path).leaves.values()
    assert [(leaf.omitted, leaf.trainable, leaf.tied_to) for leaf in leaves] == [
        (True, False, None),
        (False, True, None),
        (False, True, "model/embed"),
    ]


def test_it_is_never_overwritten(path):
    relume.save(path, {"w": GRID}, format="orbax")
    with pytest.raises(relume.ExistsError):
        relume.save(path, {"w": GRID + 1}, format="orbax")
    with pytest.raises(relume.UnsupportedError, match="atomically"):
        relume.save(path, {"w": GRID + 1}, format="orbax", overwrite=True)
    assert_same(relume.load(path), {"w": GRID})


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    "damage", [flip, lambda file: file.write_bytes(file.read_bytes()[:-2]), lambda f: f.unlink()]
)
def test_damage_to_any_file_is_named(path, damage):
    relume.save(path, {"w": np.ones(10_000), "name": "run", "k": jax.random.key(0)}, format="orbax")
    files = [file.relative_to(path) for file in path.rglob("*") if file.is_file()]
    assert MANIFEST in map(str, files)
    for file in files:
        copy = shutil.copytree(path, path.with_name(f"copy{files.index(file)}"))
        damage(copy / file)
        with pytest.raises(relume.CorruptError, match=file.name):
            relume.open(copy).verify()


def test_a_changed_value_is_never_returned(path):
    relume.save(path, {"w": np.ones(10_000)}, format="orbax")
    flip(data := max(path.glob("d/*"), key=lambda file: file.stat().st_size))
    with pytest.raises(relume.CorruptError, match=rf"(?s)data of w .*{data.name}"):
        relume.load(path)


def test_a_full_disk_is_an_os_error_and_leaves_nothing(path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 22, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            relume.save(path, {"w": np.ones(1 << 20)}, format="orbax")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert not [*path.parent.iterdir()]


def test_any_folder_name(path):
    relume.save(folder := path / "a b%20[é]?", {"w": GRID}, format="orbax")
    assert_same(relume.load(folder), {"w": GRID})
