"""The files of Equinox, Grain and OmegaConf, written and read back by the libraries themselves."""

import json

import equinox as eqx
import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch
from omegaconf import OmegaConf

import relume

WEIGHTS = {"w": np.arange(4.0)}


def dataset():
    return iter(grain.MapDataset.range(50).shuffle(3).to_iter_dataset().batch(2))


def loader():
    sampler = grain.samplers.IndexSampler(50, grain.sharding.NoSharding(), shuffle=True, seed=3)
    return iter(
        grain.DataLoader(data_source=grain.sources.RangeDataSource(0, 50, 1), sampler=sampler)
    )


def advanced(iterator):
    for _ in range(5):
        next(iterator)
    return iterator


def assert_same_next(restored, original):
    assert np.array_equal([next(restored), next(restored)], [next(original), next(original)])


@pytest.mark.parametrize("make", [dataset, loader])
def test_a_step_with_grain_and_json_items_comes_in_and_goes_out(tmp_path, make):
    original, config = advanced(make()), {"depth": 2, "name": "run"}
    items = ocp.args.Composite(
        state=ocp.args.StandardSave(WEIGHTS),
        data=grain.checkpoint.CheckpointSave(original),
        config=ocp.args.JsonSave(config),
    )
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(5, args=items)

    with relume.Run(tmp_path) as run:
        step, state = run.resume({"state": {"w": np.zeros(4)}, "data": make(), "config": None})
    assert (step, state["config"], state["state"]["w"].tolist()) == (5, config, [0, 1, 2, 3])
    assert_same_next(state["data"], original)

    relume.save(tmp_path / "7", state, format="orbax")
    items = ocp.args.Composite(
        state=ocp.args.StandardRestore(WEIGHTS),
        data=grain.checkpoint.CheckpointRestore(make()),
        config=ocp.args.JsonRestore(),
    )
    with ocp.CheckpointManager(tmp_path) as manager:
        found = manager.restore(manager.latest_step(), args=items)
    assert (found["config"], found["state"]["w"].tolist()) == (config, [0, 1, 2, 3])
    assert_same_next(found["data"], original)


def test_the_iterators_of_a_larger_job_need_on_resize(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        item = grain.checkpoint.CheckpointSave(original := advanced(dataset()))
        manager.save(1, args=ocp.args.Composite(data=item))
    folder = tmp_path / "1" / "data"
    (folder / "process_0-of-1.json").rename(folder / "process_0-of-2.json")
    with pytest.raises(relume.CorruptError, match="process_1-of-2"):
        relume.open(tmp_path)
    (folder / "process_1-of-2.json").write_text(json.dumps(dataset().get_state()))
    with pytest.raises(relume.ContractError, match="on_resize"):
        relume.restore(tmp_path, {"data": dataset()})
    found = relume.restore(tmp_path, {"data": dataset()}, on_resize="first")
    assert_same_next(found["data"], original)


def equinox_state(seed):
    key = jax.random.key(seed)
    model = eqx.nn.Sequential([eqx.nn.MLP(2, 2, 2, 1, key=key), eqx.nn.Dropout(0.1 + seed / 10)])
    slots = optax.adam(0.1).init(eqx.filter(model, eqx.is_array))
    # JAX takes the keys of a dict in sorted order, which this is not.
    rest = {"z": jnp.full(2, seed, jnp.bfloat16), "a": jnp.full(2, -seed, jnp.bfloat16)}
    return {"slots": slots, "model": model, "step": seed, "rest": rest}


def test_an_eqx_file_is_its_leaves(tmp_path):
    eqx.tree_serialise_leaves(tmp_path / "run", state := equinox_state(1))
    leaves = jax.tree.leaves(eqx.filter(state, eqx.is_array_like))
    for found, leaf in zip(relume.load(tmp_path / "run.eqx"), leaves, strict=True):
        assert (found.dtype, found.tobytes()) == (
            np.asarray(leaf).dtype,
            np.asarray(leaf).tobytes(),
        )


def test_an_eqx_file_fills_the_tree_that_was_saved(tmp_path):
    eqx.tree_serialise_leaves(path := tmp_path / "run.eqx", state := equinox_state(1))
    for target in (equinox_state(0), eqx.filter_eval_shape(equinox_state, 0)):
        with pytest.warns(relume.InexactWarning, match="by position"):
            assert eqx.tree_equal(relume.restore(path, target), state, typematch=True)
    with pytest.raises(relume.ContractError, match="with no names"):
        relume.restore(path, state["model"])
    with pytest.warns(relume.InexactWarning), pytest.raises(relume.ContractError, match="rng"):
        relume.restore(path, state | {"rng": relume.RNG()})
    first = relume.restore(path, {"w": jnp.zeros((2, 2))}, sources={"w": "0"})["w"]
    assert jnp.array_equal(first, state["model"][0].layers[0].weight)


def test_a_config_in_a_torch_file_spoils_nothing(tmp_path):
    config = {"model": {"widths": [1, {"last": 2}]}, "rate": 0.1, "same": "${rate}"}
    torch.save({"hyper_parameters": OmegaConf.create(config), "w": torch.ones(1)}, tmp_path / "a")
    assert relume.load(tmp_path / "a") == {"hyper_parameters": config, "w": 1}
