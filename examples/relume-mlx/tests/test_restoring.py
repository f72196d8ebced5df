"""What a user of MLX meets, beyond the conformance suite."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from mlx import nn, optimizers
from mlx.utils import tree_flatten

import relume

TRAIN = Path(__file__).parents[1] / "train.py"
# The save of step 20 is under way by then.
KILLED_AT_STEP_21 = """
import os, runpy, sys
def print(line, **options):
    if line.startswith("step 21:"):
        os.kill(os.getpid(), 9)
del sys.argv[0]
runpy.run_path(sys.argv[0], {"print": print})
"""


def network(seed, outputs=2):
    mx.random.seed(seed)
    return nn.Sequential(nn.Linear(2, 2), nn.relu, nn.Linear(2, outputs))


def holding(**parts):
    module = nn.Module()
    for name, part in parts.items():
        module[name] = part
    return module


def update(model, optimizer):
    optimizer.update(model, model.trainable_parameters())


def flat(tree):
    return {name: array.tolist() for name, array in tree_flatten(tree)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


@pytest.fixture
def saved(path):
    state = {"model": network(0), "optimizer": optimizers.Adam(0.1)}
    update(*state.values())
    relume.save(path, state)
    return state


def test_a_killed_run_resumes_exactly(tmp_path):
    def train(folder, *launcher):
        command = [sys.executable, *launcher, TRAIN, tmp_path / folder]
        done = subprocess.run(command, check=False, stdout=subprocess.PIPE, text=True)
        assert done.returncode == (-signal.SIGKILL if launcher else 0)
        return done.stdout.splitlines()

    unbroken = train("unbroken")
    train("killed", "-c", KILLED_AT_STEP_21)
    resumed = train("killed")
    assert 1 < len(resumed) < len(unbroken)
    assert resumed == unbroken[-len(resumed) :]


def test_slots_follow_a_model_that_has_moved(path, saved):
    target = {"nets": {"student": network(1)}, "optimizer": optimizers.Adam(0.1)}
    relume.restore(path, target, sources={"nets/student": "model"})
    assert flat(target["optimizer"].state) == flat(saved["optimizer"].state)


def test_a_model_inside_a_new_one_needs_an_initialised_optimizer(path, saved):
    target = {"model": holding(body=network(1)), "optimizer": optimizers.Adam(0.1)}
    with pytest.raises(relume.ContractError, match="initialise the optimizer before the restore"):
        relume.restore(path, target, sources={"model/body": "model"})
    target["optimizer"].init(target["model"].trainable_parameters())
    relume.restore(path, target, sources={"model/body": "model"})
    assert flat(target["optimizer"].state["body"]["layers"]) == flat(
        saved["optimizer"].state["layers"]
    )


def test_an_optimizer_of_a_part_of_the_model(path):
    model, optimizer = holding(body=network(0), head=nn.Linear(2, 1)), optimizers.Adam(0.1)
    update(model.body, optimizer)
    relume.save(path, {"model": model, "optimizer": optimizer})
    target = {
        "model": holding(body=network(1), head=nn.Linear(2, 1)),
        "optimizer": optimizers.Adam(1.0),
    }
    assert flat(relume.restore(path, target)["optimizer"].state) == flat(optimizer.state)


def test_an_optimizer_alone(path, saved):
    restored = relume.restore(path, {"optimizer": optimizers.Adam(1.0)})
    assert flat(restored["optimizer"].state) == flat(saved["optimizer"].state)


def test_a_model_and_its_average_must_be_renamed_alike(path):
    def state(name):
        models = {key: holding(**{name: nn.Linear(2, 2)}) for key in ("model", "average")}
        return models | {"optimizer": optimizers.Adam(0.1)}

    old = state("old")
    update(old["model"], old["optimizer"])
    relume.save(path, old)
    sources = {"model/new": "model/old"}
    with pytest.raises(relume.ContractError, match="rename them alike"):
        relume.restore(path, state("new") | {"average": old["average"]}, sources=sources)
    new = relume.restore(path, state("new"), sources=sources | {"average/new": "average/old"})
    assert flat(new["optimizer"].state["new"]) == flat(old["optimizer"].state["old"])


def test_slots_do_not_go_to_a_new_head(path, saved):
    target = {"model": network(1, outputs=3), "optimizer": optimizers.Adam(0.1)}
    with pytest.raises(
        relume.ContractError, match=re.escape("model/layers/2/weight have the shape (2, 2)")
    ):
        relume.restore(path, target, keep=["model/layers/2"])
    relume.restore(path, target, keep=["model/layers/2", "optimizer"])
    update(*target.values())
    assert target["optimizer"].step.item() == 1


def test_kept_slots_of_a_new_optimizer_start_afresh(path, saved):
    target = {"model": network(1), "optimizer": optimizers.Adam(0.1)}
    relume.restore(path, target, keep=["optimizer/slots/layers/2"])
    assert flat(target["optimizer"].state["layers"]) == flat(saved["optimizer"].state["layers"][:1])
    update(*target.values())
    assert target["optimizer"].step.item() == 2


def test_another_class_is_refused_by_name(path, saved):
    with pytest.raises(relume.ContractError, match="'Adam', and the target's is 'AdamW'"):
        relume.restore(path, {"model": network(1), "optimizer": optimizers.AdamW(0.1)})


def test_a_shared_layer_stays_shared_beside_a_kept_one(path):
    def model():
        shared = nn.Linear(2, 2)
        return holding(embed=shared, head=shared, other=nn.Linear(2, 2))

    relume.save(path, {"model": (original := model())})
    restored = relume.restore(path, {"model": model()}, keep=["model/other"])["model"]
    assert restored.embed is restored.head
    assert flat(restored.head) == flat(original.head)


def test_another_setting_is_warned_of(path):
    relume.save(path, {"model": nn.LayerNorm(2, eps=0.1)})
    with pytest.warns(relume.InexactWarning, match="eps was 0.1, and is 0.2"):
        relume.restore(path, {"model": nn.LayerNorm(2, eps=0.2)})


def test_an_array_is_unfrozen_though_its_list_was_frozen_as_a_whole(path):
    saved, target = (holding(taps=[mx.ones(2), mx.ones(2)]) for _ in range(2))
    relume.save(path, {"model": saved.freeze(keys="taps.1")})
    relume.restore(path, {"model": target.freeze(keys="taps")}, check_trainable="saved")
    assert [*flat(target.trainable_parameters())] == ["taps.0"]
