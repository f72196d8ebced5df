"""What pruning keeps, and what it must never touch."""

import os
from math import inf, nan
from pathlib import Path

import pytest

import relume
from exact_trees import files_in
from relume.plugin import Location
from run_support import DAMAGE, fill, leave_debris, make_future, resumed, state_of

BEST = ("loss", "min", 1)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [*range(1, 13)]),
        ({"keep_last": 3}, [10, 11, 12]),
        ({"keep_every": 5}, [5, 10, 12]),
        ({"keep_best": BEST}, [1, 12]),
        ({"keep_last": 2, "keep_every": 4, "keep_best": ("loss", "min", 2)}, [1, 2, 4, 8, 11, 12]),
    ],
)
def test_twelve_saves(folder, options, kept, remote):
    folder = f"memory:/{folder}" if remote else folder
    assert fill(folder, range(1, 13), range(1, 13), **options).steps() == kept
    assert set(Location(folder).listing()) == {f"step-{step}" for step in kept}


@pytest.mark.filterwarnings("ignore:.*may have diverged")
@pytest.mark.parametrize(
    ("mode", "losses", "kept"),
    [
        ("min", [nan, 2, 1, nan], [3]),
        ("max", [nan, 2, 1, 1.5], [2]),
        ("min", [nan, None, nan, nan], []),
        ("min", [nan, inf, None, nan], [2]),
        ("max", [1, 1, 1, 1], [1]),
    ],
)
def test_the_best_is_a_number_and_is_remembered_across_restarts(folder, mode, losses, kept):
    for step, loss in enumerate(losses, 1):
        run = fill(folder, [step], [loss], keep_last=1, keep_best=("loss", mode, 1))
    assert run.steps() == [*kept, 4]


def test_a_metric_that_is_never_given_is_pointed_out_once(folder, caplog):
    fill(folder, [1, 2], [1, 2], keep_best=("val_loss", "min", 1))
    assert len(caplog.messages) == 1 and "'val_loss'" in caplog.text


def test_debris_does_not_block_a_save_and_goes_after_it(folder):
    run = fill(folder, [1])
    for step in (0, 2, 7):
        leave_debris(run.path(step))
    assert resumed(run) == 1
    run.save(2, state_of(2))
    run.wait()
    assert sorted(os.listdir(folder)) == ["step-1", "step-2"] and len(os.listdir(run.path(2))) == 2


def test_a_skipped_step_is_not_counted_even_after_a_restart(folder):
    options = {"keep_last": 2, "keep_best": BEST}
    DAMAGE["flipped data"](fill(folder, [1, 2, 3], [5, 6, 0]).path(3))
    with relume.Run(folder) as run, pytest.warns(UserWarning):
        assert resumed(run) == 2
        run.save(4, state_of(4), metrics={"loss": 7})
    assert fill(folder, [5], [8], keep_last=3, keep_best=BEST).steps() == [1, 2, 3, 4, 5]
    assert fill(folder, [6], [9], **options).steps() == [1, 5, 6]


def test_a_step_that_lost_its_manifest_is_not_counted(folder):
    with relume.Run(folder, keep_last=2) as run:
        for step in (1, 2):
            run.save(step, state_of(step))
        run.wait()
        os.unlink(f"{run.path(2)}/manifest.json")
        run.save(3, state_of(3))
    assert run.steps() == [1, 3]


def test_unknown_versions_and_other_files_are_untouched(folder, tmp_path):
    run = fill(folder, [1, 2])
    make_future(run.path(1))
    elsewhere = fill(tmp_path / "elsewhere", [3])
    os.symlink(elsewhere.path(3), run.path(3))
    others = ["log", "step-0", "step-007/a", "step-2/a.safetensors", "step-4/manifest.json"]
    for name in others:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")
    future = files_in(run.path(1))
    fill(folder, [5, 6], keep_last=1)
    assert files_in(run.path(1)) == future and resumed(elsewhere) == 3
    assert [(folder / name).read_text() for name in others] == ["{}"] * len(others)
    assert os.listdir(run.path(2)) == ["a.safetensors"] and not Path(run.path(5)).exists()


def test_pruning_follows_the_commit_and_removes_the_manifest_first(folder, monkeypatch, caplog):
    run = fill(folder, [1], keep_last=1)

    def remove_only_manifests(location, remove=Location.remove):
        assert resumed(relume.Run(folder)) == 2
        if location.name != "manifest.json":
            raise PermissionError("read-only")
        remove(location)

    with monkeypatch.context() as patch:
        patch.setattr(Location, "remove", remove_only_manifests)
        run.save(2, state_of(2))
        run.wait()
    assert run.steps() == [2] and "read-only" in caplog.text
    fill(folder, [3], keep_last=1)
    assert os.listdir(folder) == ["step-3"]


def test_a_step_saved_below_newer_ones_is_not_pruned_at_once(folder):
    with fill(folder, [8, 9], keep_last=1) as run, pytest.warns(relume.InexactWarning):
        run.save(2, state_of(2), overwrite=True)
    assert run.steps() == [2, 9]


@pytest.mark.parametrize(
    "options",
    [
        {"keep_last": 0},
        {"keep_last": True},
        {"keep_every": 2.5},
        {"keep_best": "loss"},
        {"keep_best": ("loss", "lowest", 1)},
        {"keep_best": ("loss", "min", 0)},
    ],
)
def test_a_rule_that_makes_no_sense_is_refused(folder, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        relume.Run(folder, **options)
