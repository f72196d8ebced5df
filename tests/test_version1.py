"""Checkpoints of format version 1 open, whole, in every release."""

import shutil

import numpy as np
import pytest

import relume
import version1_states as states
from version1_states import FOLDER, WEIGHT


@pytest.mark.parametrize("name", states.CONTRACT_FORMATS)
def test_every_kind_of_value(name):
    with relume.open(FOLDER / f"plain-{name}") as checkpoint:
        assert (checkpoint.format, checkpoint.metadata) == (name, {"a": 1})
        assert checkpoint.verify()
        tree = checkpoint.read()
    assert repr(tree) == repr(states.plain())
    assert tree["arrays"]["tied"] is tree["arrays"]["weight"]


def test_a_fingerprint_still_knows_its_base():
    assert relume.restore(FOLDER / "omitted", states.adapter(False))["lora"].tolist() == [3, 3]
    assert not relume.check(FOLDER / "omitted", states.adapter(False) | {"base": WEIGHT + 1}).ok


@pytest.mark.parametrize("name", ["torch", "two-ranks"])
def test_torch(name):
    state = relume.restore(FOLDER / name, states.torch_state(False))
    weight, optimizer, gradients = state["model"][0].weight, state["optimizer"], state["gradients"]
    assert weight.tolist() == WEIGHT.tolist()
    slots = {slot: values.unique().tolist() for slot, values in optimizer.state[weight].items()}
    assert slots == {"step": [1], "exp_avg": [0.25], "exp_avg_sq": [0.0625]}
    assert (optimizer.param_groups[0]["lr"], state["scheduler"].last_epoch) == (0.125, 1)
    assert (weight.grad.unique().tolist(), gradients.microbatches, gradients.weight) == (
        [0.5],
        3,
        0.75,
    )


def test_global_generators():
    import torch

    relume.restore(FOLDER / "torch", {"rng": relume.RNG()})
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(7)))


def test_a_run_goes_on_and_keeps_its_best_step(tmp_path):
    folder = shutil.copytree(FOLDER / "run", tmp_path / "run")
    history = relume.Run(folder).history()
    assert [(one.step, one.status, one.best) for one in history] == [
        (2, "complete", True),
        (4, "complete", False),
        (5, "complete", False),
    ]
    assert history[1].metrics == {"loss": 2.5} and relume.open(folder).metadata["a"] == 5
    with relume.Run(folder, keep_last=2, keep_best=("loss", "min", 1)) as run:
        step, state = run.resume({"w": np.zeros_like(WEIGHT)})
        assert step == 5 and state["w"].tolist() == (WEIGHT * 5).tolist()
        run.save(6, state, metrics={"loss": 2.0})
    assert run.steps() == [2, 5, 6]


def test_per_rank_values():
    with relume.open(FOLDER / "two-ranks") as checkpoint:
        assert checkpoint.verify()
        assert checkpoint.leaves["model/0.weight"].shards == 2
        assert checkpoint.record.tree["position"].values == {0: 10, 1: 11}


def test_jax():
    import jax

    state = relume.restore(FOLDER / "jax", states.jax_state(False), trainable=["train/params"])
    train, (adam, _) = state["train"], state["train"].opt_state
    assert (train.step, adam.count, train.params["kernel"].tolist()) == (1, 1, WEIGHT.tolist())
    assert np.unique([adam.mu["kernel"], adam.nu["kernel"]]).tolist() == [0.0625, 0.25]
    assert state["key"] == jax.random.key(7)


def test_keras():
    restored, expected = (
        relume.restore(FOLDER / "keras", states.keras_state(False)),
        states.keras_state(True),
    )
    assert restored["model"].weights[0].numpy().tolist() == WEIGHT.tolist()
    assert restored["model"].variables[-1].numpy().tolist() == [7, 0]
    ours, theirs = (
        [v.numpy().tolist() for v in state["optimizer"].variables] for state in (restored, expected)
    )
    assert ours == theirs
