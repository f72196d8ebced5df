"""Choosing a checkpoint, and refusing a target that does not fit it."""

import errno
import os
import shutil
from unittest import mock

import numpy as np
import pytest

import relume
from exact_trees import files_in
from relume_safetensors._formats.relume.disk import DiskSource
from run_support import DAMAGE, fill, leave_debris, make_future, resumed, state_of

pytestmark = pytest.mark.filterwarnings("error")


def test_an_empty_folder_calls_each_build_and_writes_nothing(folder):
    target = {"depth": 2, "net": relume.Build(lambda state, saved: [saved] * state["depth"])}
    assert relume.Run(folder).resume(target) == (0, {"depth": 2, "net": [None, None]})
    assert not folder.exists()


def test_a_mistyped_option_shows_in_an_empty_folder(folder):
    with pytest.raises(TypeError, match="kep"):
        relume.Run(folder).resume({}, kep=["w"])


def test_the_newest_step_is_chosen_by_number_and_nothing_changes(folder, tmp_path):
    fill(folder, [0, 9, 10, 100])
    leave_debris(folder / "step-200")
    moved = shutil.move(folder, tmp_path / "moved")
    before = files_in(moved)
    assert resumed(relume.Run(moved)) == 100 and files_in(moved) == before


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_step_is_skipped_and_may_be_replaced(folder, kind):
    run = fill(folder, [1, 2, 3])
    for step in (2, 3):
        DAMAGE[kind](run.path(step))
    with relume.Run(folder) as run:
        with pytest.warns(UserWarning, match="step [23]"):
            assert resumed(run) == 1
        run.save(2, state_of(2))
        run.save(3, state_of(3))
        with pytest.raises(relume.ExistsError):
            run.save(3, state_of(3))
    assert resumed(run) == 3 and len(os.listdir(run.path(3))) == 2


def test_with_no_sound_step_it_raises_and_leaves_the_target(folder):
    with relume.Run(folder) as run:
        run.save(1, {"a": np.ones(1 << 20), "b": np.ones(9)})
    DAMAGE["flipped data"](run.path(1))
    target, build = {"a": np.zeros(1 << 20), "b": np.zeros(9)}, mock.Mock()
    with pytest.warns(UserWarning), pytest.raises(relume.CorruptError, match="step 1") as caught:
        run.resume(target | {"c": relume.Build(build)})
    assert not (caught.value.modified or target["a"].any() or build.called)


def test_only_damage_causes_a_fallback(folder):
    run = fill(folder, [1])
    run.save(2, {"w": np.zeros(7), "n": 2})
    with pytest.raises(relume.ContractError):
        resumed(run)
    unreadable = mock.patch.object(DiskSource, "read", side_effect=OSError(errno.EIO, "lost"))
    with unreadable, pytest.raises(OSError):
        resumed(run)
    make_future(run.path(2))
    with pytest.raises(relume.VersionError):
        resumed(run)


def test_every_saved_item_must_be_in_the_target(folder):
    run = fill(folder, [1])
    target = {"w": np.zeros(100, int)}
    with pytest.raises(relume.ContractError, match="lacks: n;"):
        run.resume(target)
    assert not target["w"].any()
    with pytest.warns(UserWarning, match="lacks: n"):
        assert run.resume(target, unexpected="warn")[0] == 1
    assert run.resume(target, unexpected="ignore")[0] == 1


@pytest.mark.parametrize("sources", [{"count": "n"}, lambda path, _: {"count": "n"}.get(path)])
def test_an_item_that_is_read_under_another_name_is_not_left_behind(folder, sources):
    run = fill(folder, [4])
    assert run.resume({"w": np.zeros(100, int), "count": 0}, sources=sources)[1]["count"] == 4
    with pytest.raises(relume.ContractError, match="lacks: w;"):
        run.resume({"count": 0}, sources=sources)


@pytest.mark.parametrize("name", ["step-1", "step-1/manifest.json"])
def test_one_checkpoint_does_not_pass_for_an_empty_run(folder, name):
    fill(folder, [1])
    for call in (resumed, lambda run: run.save(2, state_of(2))):
        with pytest.raises(relume.ContractError, match="a run is a folder"):
            call(relume.Run(folder / name))


def test_history_describes_every_step(folder):
    run = fill(folder, [1, 2, 3, 4], [3, 2, 1, 1], keep_last=9, keep_best=("loss", "min", 1))
    DAMAGE["empty manifest"](run.path(3))
    make_future(run.path(4))
    leave_debris(run.path(5))
    found = [(s.step, s.status, s.nbytes, s.metrics, s.best) for s in relume.Run(folder).history()]
    assert found == [
        (1, "complete", 800, {"loss": 3}, False),
        (2, "complete", 800, {"loss": 2}, True),
        (3, "damaged", 0, {}, False),
        (4, "unknown", 0, {}, False),
        (5, "incomplete", 0, {}, False),
    ]
