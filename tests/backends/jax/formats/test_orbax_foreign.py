import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState

import relume
from jax_support import assert_same, fingerprints, sharding
from relume_jax._formats.orbax.zarr import DiskArray

GRID = np.arange(64, dtype=np.float32).reshape(8, 8)


def write(path, tree, **layout):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**layout)) as checkpointer:
        checkpointer.save(path, tree)


@pytest.mark.parametrize("name", ["aggregate_some", "v0_direct", "v1_composite"])
def test_samples(samples, name):
    expected = json.loads((samples / "expected.json").read_text())[f"orbax/{name}"]
    assert fingerprints(relume.load(samples / "orbax" / name)) == sorted(expected)


def test_a_sample_without_its_data_is_corrupt(samples):
    with pytest.raises(relume.CorruptError, match="data_missing"):
        relume.load(samples / "orbax" / "data_missing")


def test_a_folder_from_before_the_metadata_file(samples, path):
    shutil.copytree(samples / "orbax" / "aggregate_some", item := path / "7" / "default")
    item.chmod(0o700)
    (item / "_METADATA").unlink()
    for folder in (item, item.parent):
        assert_same(relume.load(folder), relume.load(samples / "orbax" / "aggregate_some"))


@pytest.mark.parametrize("ocdbt", [True, False])
@pytest.mark.parametrize("zarr3", [True, False])
def test_every_layout_reads_as_orbax_reads_it_and_reshards(path, ocdbt, zarr3):
    tree = {
        "w": jax.device_put(GRID, sharding((2, 2), "x", "y")),
        "arrays": [np.zeros(2), jnp.ones(2, jnp.bfloat16), jnp.array([-2, 3], jnp.int4)],
        "plain": {"n": 3, "x": 0.5, "yes": True, "a/b": "text", "none": None, "e": {}, "l": []},
    }
    write(path, tree, use_ocdbt=ocdbt, use_zarr3=zarr3)
    found = relume.load(path)
    assert_same(found["arrays"][:2], tree["arrays"][:2])
    assert (found["arrays"][2].tolist(), found["plain"]) == ([-2, 3], tree["plain"])
    for spec in [("x",), (None, "x")]:
        target = jax.ShapeDtypeStruct((8, 8), np.float32, sharding=sharding((8,), *spec))
        assert_same(relume.restore(path, {"w": target}), {"w": GRID})


def test_only_the_chunks_asked_for_are_read_and_a_lost_one_is_not_zeros(path):
    write(path, {"w": jax.device_put(GRID, sharding((2,), "x")), "b": GRID}, use_ocdbt=False)
    (path / "w" / "1.0").unlink()
    checkpoint = relume.open(path)
    assert_same(checkpoint.read("b"), GRID)
    assert_same(checkpoint.leaves["w"].array.get(relume.plugin.Box((1, 0), (2, 8))), GRID[1:3])
    with pytest.raises(relume.CorruptError, match="'w'"):
        checkpoint.read("w")


def test_linen_and_nnx_states_restore_into_their_own_classes(path):
    tx = optax.MultiSteps(optax.adamw(0.1), 2)

    def make(seed):
        model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(seed)), nnx.relu)
        params = {
            "kernel": linen.Partitioned(jnp.full(2, seed, float), ("x",)),
            "n": {0: GRID * seed},
        }
        train = TrainState.create(apply_fn=len, params=params, tx=tx).replace(step=seed)
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        return {"model": model, "opt": optimizer, "rngs": nnx.Rngs(seed), "train": train}

    state = make(1)
    write(
        path, {name: part if name == "train" else nnx.state(part) for name, part in state.items()}
    )
    assert_same(relume.restore(path, make(0)), state)


def test_a_typed_key_keeps_its_algorithm(path):
    write(path, state := {"key": jax.random.key(1, impl="rbg")})
    assert_same(relume.restore(path, {"key": None}), state)


def test_the_steps_of_a_manager(path):
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"])
    with ocp.CheckpointManager(path / "one", options=options) as manager:
        for step in (1, 2):
            manager.save(
                step, args=ocp.args.StandardSave({"w": GRID * step}), metrics={"loss": 0.5}
            )
    assert_same(relume.load(path / "one" / "2"), {"w": GRID * 2})
    assert relume.open(path / "one" / "2").metadata == {"metrics": {"loss": 0.5}}
    assert_same(relume.load(path / "one"), {"w": GRID * 2})

    items = {"state": ocp.args.StandardSave({"w": GRID}), "config": ocp.args.JsonSave({"depth": 2})}
    with ocp.CheckpointManager(path / "many") as manager:
        manager.save(1, args=ocp.args.Composite(**items))
    assert_same(
        relume.load(step := path / "many" / "1"), {"state": {"w": GRID}, "config": {"depth": 2}}
    )
    assert_same(relume.load(step / "state"), {"w": GRID})
    shutil.rmtree(step / "state")
    with pytest.raises(relume.CorruptError, match="lost its item 'state'"):
        relume.open(step)


def test_the_one_tree_of_the_newer_interface(path):
    save = getattr(ocp.v1, "save", None) or ocp.v1.save_pytree  # its name in Orbax 0.11
    save(path, {"w": GRID})
    assert_same(relume.load(path), {"w": GRID})


def test_an_unfinished_save_is_refused(path):
    write(path, {"w": GRID})
    temporary = shutil.copytree(path, path.with_name("3.orbax-checkpoint-tmp-0"))
    (path / "commit_success.txt").unlink(missing_ok=True)  # Orbax 0.11 writes none.
    facts = json.loads((step := path / "_CHECKPOINT_METADATA").read_text())
    step.write_text(json.dumps(facts | {"commit_timestamp_nsecs": None}))
    for folder in (temporary, path):
        with pytest.raises(relume.CorruptError, match="unfinished"):
            relume.open(folder)


def test_arrays_that_orbax_wrote_over_each_other_are_refused(path):
    write(path, {"a.b": GRID, "a": {"b": GRID + 1}})
    with pytest.raises(relume.CorruptError, match=r"'a\.b', so one overwrote the other"):
        relume.load(path)


@pytest.mark.parametrize("name", ["_METADATA", "manifest.ocdbt", "d/*", "_strings.json"])
def test_a_lost_or_shortened_file_is_corrupt(path, name):
    write(path, {"w": GRID, "name": "run"})
    file = next(path.glob(name))
    for damage in (lambda: file.write_bytes(file.read_bytes()[:-3]), file.unlink):
        damage()
        with pytest.raises(relume.CorruptError):
            relume.load(path)


@pytest.mark.parametrize("spec", [("x",), (None, "x")])
def test_a_chunk_is_decoded_once_for_all_its_parts(path, monkeypatch, spec):
    write(path, {"w": jax.device_put(GRID, sharding((2,), "x"))})
    decoded, read = [], DiskArray.read
    monkeypatch.setattr(DiskArray, "read", lambda self, box: decoded.append(box) or read(self, box))
    target = jax.ShapeDtypeStruct((8, 8), np.float32, sharding=sharding((8,), *spec))
    assert_same(relume.restore(path, {"w": target}), {"w": GRID})
    assert sum(box.size for box in decoded) == GRID.size


class Note:
    pass


class NoteHandler(ocp.type_handlers.TypeHandler):
    def typestr(self):
        return "Note"

    async def serialize(self, values, infos, args=None):
        (infos[0].parent_dir / "note.txt").write_text("text")
        return []

    async def metadata(self, infos):
        raise NotImplementedError

    deserialize = metadata


def test_a_leaf_of_a_users_own_type_spoils_no_other(path):
    handlers = (Note, NoteHandler()), (np.ndarray, ocp.type_handlers.NumpyHandler())
    registry = ocp.type_handlers.create_type_handler_registry(*handlers)
    write(path, {"note": Note(), "w": GRID}, type_handler_registry=registry)
    target = {"w": np.zeros_like(GRID), "note": np.zeros((), np.uint8)}
    with pytest.raises(relume.UnsupportedError, match=r"^note has the type 'Note'"):
        relume.restore(path, target)
    assert not target["w"].any()
    assert_same(relume.restore(path, {"w": target["w"]}), {"w": GRID})
