"""Steps that go out to a `CheckpointManager`, and folders that come in from Orbax's neighbours."""

import pickle
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from flax import linen, nnx, serialization
from flax.training.train_state import TrainState
from orbax.checkpoint import args, v1

import relume
from jax_support import assert_same

GRID = np.arange(4096, dtype=np.float32).reshape(64, 64)
HALF = GRID.astype(jnp.bfloat16)
T5X_STATE = {"param_states": {"empty": {}, "frozen": None}, "step": np.array(9, np.int32)}
CONFIG = {"depth": 2, "paths": {"a/b": "c"}, "seed": 2**100}
TX = optax.adam(0.1)
pytestmark = pytest.mark.filterwarnings("error::relume.InexactWarning")


def train_state(scale):
    return TrainState.create(apply_fn=len, params={"w": jnp.asarray(GRID) * scale}, tx=TX)


def restore(run, request=None):
    with ocp.CheckpointManager(run) as manager:
        return manager.restore(manager.latest_step(), args=request)


def test_each_key_is_an_item_and_the_manager_goes_on(path):
    state = {"state": train_state(1), "keys": {"drop": jax.random.key(3)}, "config": CONFIG}
    state |= {"mask": np.arange(3), "epoch": 4}
    relume.save(path / "10", state, format="orbax", metadata={"note": "x"})
    request = args.Composite(
        state=args.StandardRestore(train_state(0)),
        keys=args.StandardRestore({"drop": jax.random.key(0)}),
        config=args.JsonRestore(),
        mask=args.ArrayRestore(),
        epoch=args.JsonRestore(),
    )
    found = restore(path, request)
    for name in ("state", "keys", "mask"):
        assert_same(found[name], state[name])
    assert (found["config"], found["epoch"]) == (CONFIG, 4)
    assert restore(path)["config"] == CONFIG
    assert_same(relume.load(path / "10" / "state")["params"], {"w": GRID})
    assert relume.load(path)["config"] == CONFIG and relume.open(path).verify()
    stored = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    assert stored < 5 * GRID.nbytes

    with ocp.CheckpointManager(path, options=ocp.CheckpointManagerOptions(max_to_keep=1)) as later:
        assert later.metadata(10).custom_metadata == {"note": "x"}
        later.save(11, args=args.Composite(state=args.StandardSave(found["state"])))
    assert [step.name for step in path.iterdir()] == ["11"]


@pytest.mark.parametrize("make", [train_state, lambda scale: {"w": GRID * scale, "n": scale}])
def test_one_tree_is_the_unnamed_item(path, make):
    relume.save(path / "3", make(1), format="orbax")
    assert_same(restore(path, args.StandardRestore(make(0))), make(1))


@pytest.mark.skipif(not hasattr(v1, "load"), reason="this Orbax has only a draft of its version 1")
def test_version_1_of_orbax_loads_steps(path):
    relume.save(path / "10", {"state": train_state(1), "config": CONFIG}, format="orbax")
    found = v1.load_checkpointables(path / "10", {"state": train_state(0), "config": None})
    assert_same(found["state"].params, train_state(1).params)
    assert found["config"] == v1.load_checkpointables(path / "10")["config"] == CONFIG
    for name, make in {"a": train_state, "b": lambda n: {"w": GRID * n, "n": n}}.items():
        relume.save(path / name / "3", make(1), format="orbax")
        assert_same(v1.load(path / name / "3", make(0)), make(1))


def test_the_user_or_the_earlier_steps_say_that_a_dict_is_one_item(path):
    tree = {"params": {"w": GRID}, "step": 1}
    relume.save(path / "1", {"default": tree}, format="orbax")
    assert_same(restore(path, args.StandardRestore(tree)), tree)
    relume.save(path / "2", tree := tree | {"step": 2}, format="orbax")
    assert_same(restore(path, args.StandardRestore(tree)), tree)


@pytest.mark.parametrize("rest", [{"step": 3}, {"bare": GRID}])
def test_a_step_is_one_tree_to_a_plain_checkpointer(path, rest):
    state = {"train": {"w": GRID, "tied": GRID, "key": jax.random.key(1, impl="rbg")}, **rest}
    relume.save(path / "step_3", state, format="orbax")
    assert_same(ocp.StandardCheckpointer().restore(path / "step_3", state), state)


def test_nnx_objects_go_out_as_their_pure_dicts(path):
    def make(seed):
        linear = nnx.Linear(2, 2, use_bias=False, rngs=(rngs := nnx.Rngs(seed)))
        model = nnx.Sequential(linear, nnx.relu, nnx.Dropout(0.5, rngs=rngs), linear)
        optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
        optimizer.update(model, nnx.state(model, nnx.Param))
        return {"model": model, "optimizer": optimizer}

    relume.save(path / "1", state := make(1), format="orbax")
    pure = {name: nnx.to_pure_dict(nnx.state(part)) for name, part in make(0).items()}
    found = restore(path, args.Composite(**{k: args.StandardRestore(v) for k, v in pure.items()}))
    for name, part in state.items():
        assert_same(found[name], nnx.to_pure_dict(nnx.state(part)))
    assert_same(relume.restore(path, make(0)), state)


class Notes(ocp.CheckpointHandler):
    """A handler of the user's own."""

    def save(self, directory, item):
        (directory / "notes.txt").write_text(item)

    def restore(self, directory):
        raise NotImplementedError


def test_an_item_of_an_unknown_handler_is_its_files(path):
    writers = {
        "state": ocp.StandardCheckpointer(),
        "config": ocp.Checkpointer(ocp.JsonCheckpointHandler("config.json")),
        "notes": ocp.Checkpointer(Notes()),
    }
    items = {"state": {"w": GRID}, "config": {"depth": 2}, "notes": "text"}
    for name, writer in writers.items():
        with writer:
            writer.save(path / "1" / name, items[name])
    (path / "1" / "_CHECKPOINT_METADATA").write_text('{"commit_timestamp_nsecs": 1}')
    found = relume.load(path / "1")
    assert_same(found.pop("state"), {"w": GRID})
    assert found == {"config": {"depth": 2}, "notes": {"notes.txt": b"text"}}
    with pytest.raises(relume.UnsupportedError, match="holds no arrays"):
        relume.open(path / "1" / "notes")


def write_t5x(folder, spec_of):
    """T5X keeps small arrays in a msgpack file, and there has a spec in place of each other."""
    name = "target.encoder.kernel"
    metadata = {"shape": [64, 64], "chunks": [32, 64], "compressor": {"id": "gzip"}}
    kvstore = {"driver": "file", "path": str(folder / name)}
    spec = {"driver": "zarr", "dtype": "bfloat16", "kvstore": kvstore, "metadata": metadata}
    ts.open(spec, create=True).result().write(HALF).result()
    optimizer = {"state": T5X_STATE, "target": {"kernel": spec_of(spec, name)}}
    index = serialization.msgpack_serialize({"version": 3, "optimizer": optimizer})
    (folder / "checkpoint").write_bytes(index)
    for suffix in ("index", "data-00000-of-00001"):
        (folder / f"train_ds-000-of-001.{suffix}").write_bytes(b"an iterator")


IN_A_BUCKET = {"driver": "gcs", "bucket": "t5x-dummy-bucket"}
T5X_SPECS = {
    "on a disk": lambda spec, name: ts.Spec(
        spec | {"kvstore": {"driver": "file", "path": name}}
    ).to_json(),
    "in a bucket": lambda spec, name: spec | {"kvstore": IN_A_BUCKET | {"path": f"{name}/"}},
    "older": lambda spec, name: spec | {"kvstore": {"driver": "gfile"}, "path": name},
}


@pytest.mark.parametrize("spec", T5X_SPECS)
def test_a_t5x_folder(path, spec):
    write_t5x(step := path / "checkpoint_9", T5X_SPECS[spec])
    shutil.copytree(step, path / "checkpoint_10.tmp-1700000000", ignore=lambda *_: ["checkpoint"])
    expected = {"state": T5X_STATE, "target": {"kernel": HALF}}
    for folder in (path, step):
        assert_same(relume.load(folder), {"optimizer": expected, "version": 3})
    with pytest.raises(relume.NotFoundError, match="name its folder"):
        relume.open(step / "checkpoint")


def test_a_step_that_t5x_wrote_through_an_early_orbax(path):
    write_t5x(path / "checkpoint_9" / "state", lambda spec, name: f"PLACEHOLDER://{name}")
    assert_same(relume.load(path)["state"]["optimizer"]["target"], {"kernel": HALF})


def test_arrays_that_an_index_does_not_list_are_not_passed_over(path):
    write_t5x(path, lambda spec, name: {"stored_in": name})
    with pytest.raises(relume.UnsupportedError, match=r"target\.encoder\.kernel"):
        relume.open(path)


@pytest.mark.parametrize("box", [linen.Partitioned, linen.LogicallyPartitioned])
def test_a_pickled_linen_box_fills_a_live_one(path, box):
    path.write_bytes(pickle.dumps({"w": box(GRID, ("x", None))}))
    assert_same(relume.load(path), {"w": {"value": GRID}})
    assert_same(relume.restore(path, {"w": box(0 * GRID, ("x", None))})["w"].value, GRID)


class Count(nnx.Variable):
    pass


@pytest.mark.parametrize("part", [nnx.state, lambda m: nnx.to_flat_state(nnx.state(m)), nnx.clone])
def test_pickled_nnx_objects_are_their_arrays(path, monkeypatch, part):
    monkeypatch.setattr(Count, "__module__", "__main__")
    monkeypatch.setattr("__main__.Count", Count, raising=False)

    def make(value):
        layers = nnx.List([nnx.Dict(w=nnx.Param(jnp.full(2, value, float)))])
        return nnx.Dict(layers=layers, count=Count(jnp.array(value)))

    path.write_bytes(pickle.dumps({"model": part(make(3))}))
    assert sorted(relume.open(path).leaves) == ["model/count", "model/layers/0/w"]
    assert_same(relume.restore(path, {"model": make(0)}), {"model": make(3)})


@pytest.mark.parametrize("source", ["m/_values/1/_raw_value", "m/_values/1"])
def test_the_first_releases_positions_in_a_pickled_flat_state_still_lead_there(path, source):
    model = nnx.Dict(a=nnx.Param(jnp.zeros(2)), b=nnx.Dict(w=nnx.Param(jnp.ones(2))))
    path.write_bytes(pickle.dumps({"m": nnx.to_flat_state(nnx.state(model))}))
    state = relume.restore(path, {"x": np.zeros(2, "f4")}, sources={"x": source})
    assert state["x"].tolist() == [1, 1]


def test_the_first_releases_paths_into_a_pickled_state_still_lead_there(path):
    path.write_bytes(pickle.dumps(nnx.state(nnx.Dict(w=nnx.Param(jnp.ones(2))))))
    state = relume.restore(path, {"x": np.zeros(2, "f4")}, sources={"x": "_mapping/w/_raw_value"})
    assert state["x"].tolist() == [1, 1]
