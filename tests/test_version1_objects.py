"""What each release stored of other objects, and of a run's mishaps, opens in every later one."""

import datetime
import random
import shutil

import numpy as np
import pytest
import torch

import relume
import version1_objects as states
from version1_objects import EXTENDED, FILES, RECORDS
from version1_states import FOLDER, WEIGHT

pytestmark = pytest.mark.filterwarnings(
    "error::relume.InexactWarning", "ignore:'set_vital' is deprecated"
)


def check_plain_objects(state):
    assert state["meter"].width == 2 and state["records"].tolist() == RECORDS.tolist()
    assert state["python"].random() == random.Random(7).random()
    assert state["numpy"].random() == np.random.default_rng(7).random()


def check_loop(state):
    assert [batch.tolist() for batch in state["loader"]] == [[2, 3], [4, 5], [6, 7]]
    assert (state["scaler"].get_scale(), state["generator"].initial_seed()) == (4, 7)


def test_objects_from_before_attributes_were_stored():
    with pytest.warns(relume.InexactWarning, match="lacks the attributes count, total"):
        state = relume.restore(FOLDER / "objects", states.plain_objects(False))
    check_plain_objects(state)


def test_a_loader_from_before_it_had_notes():
    check_loop(relume.restore(FOLDER / "loop", states.loop(False)))


def test_single_files():
    state = relume.restore(FOLDER / "state.pt", states.with_momentum(False))
    weight = state["model"].weight
    assert weight.tolist() == WEIGHT.tolist()
    assert state["optimizer"].state[weight]["momentum_buffer"].tolist() == WEIGHT.tolist()
    model = relume.restore(FOLDER / "weights.safetensors", states.with_momentum(False)["model"])
    assert model.weight.tolist() == WEIGHT.tolist()


def test_a_step_that_a_run_skipped_still_does_not_count(tmp_path):
    folder = shutil.copytree(FOLDER / "run-skipped", tmp_path / "run")
    with relume.Run(folder, keep_last=3) as run:
        step, state = run.resume({"w": np.zeros_like(WEIGHT)})
        assert step == 4 and state["w"].tolist() == (WEIGHT * 4).tolist()
        run.save(5, state)
    assert run.steps() == [2, 3, 4, 5]


def test_attributes_and_later_kinds_of_value():
    state = relume.restore(EXTENDED / "objects", states.later_objects(False))
    check_plain_objects(state)
    assert (state["meter"].count, state["meter"].total.tolist()) == (7, [1, 1])
    assert (state["history"], state["history"].best, state["cursor"].position) == ([0.5], 0.5, 9)
    assert (state["by_phase"], state["began"]) == (
        {states.Phase.WARM: 3},
        datetime.date(2000, 1, 2),
    )
    assert state["columns"].flags.f_contiguous and state["columns"].tolist() == WEIGHT.tolist()


def test_an_inner_optimizer_strides_and_a_tensor_subclass():
    state = relume.restore(EXTENDED / "torch", states.later_torch(False))
    check_loop(state)
    optimizer, quantised = state["optimizer"], state["quantised"]
    momentum = optimizer.inner.state[state["model"].weight]["momentum_buffer"]
    assert (optimizer.passes, momentum.stride(), momentum.tolist()) == (2, (1, 5), WEIGHT.tolist())
    assert (quantised.codes.tolist(), quantised.scale) == ([3, 4], 0.5)


def test_a_metric():
    best = relume.restore(EXTENDED / "metric", states.metric(False))["best"]
    assert torch.equal(best.compute(), torch.tensor(0.75))


def test_a_rewound_run_with_files(tmp_path):
    folder = shutil.copytree(EXTENDED / "run", tmp_path / "run")
    with relume.open(folder) as newest:
        assert newest.verify() and dict(newest.files) == FILES
    with relume.Run(folder, keep_last=2) as run:
        assert [(one.step, one.status, one.metrics) for one in run.history()] == [
            (1, "complete", {}),
            (2, "complete", {"loss": 1.5}),
            (3, "abandoned", {}),
        ]
        step, state = run.resume({"w": np.zeros_like(WEIGHT)})
        assert step == 2 and state["w"].tolist() == (WEIGHT * -2).tolist()
        run.save(4, state)
    assert sorted(entry.name for entry in folder.iterdir()) == ["checkpoint-2", "checkpoint-4"]


def test_steps_that_took_their_base_from_an_earlier_one():
    assert len(list((EXTENDED / "run-reused/step-4").glob("*.safetensors"))) == 2
    for step in (1, 2, 3, 4):
        state = relume.load(EXTENDED / f"run-reused/step-{step}")
        assert state["base"].tolist() == list(range(4096))
        assert state["w"].tolist() == (WEIGHT * step).tolist()
