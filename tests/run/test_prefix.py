"""Runs whose steps are named `checkpoint-N`."""

import numpy as np
import pytest

import relume


def save_steps(folder, steps, **options):
    with relume.Run(folder, **options) as run:
        for step in steps:
            run.save(step, {"w": np.full(2, step)})


def names_in(folder):
    return sorted(entry.name for entry in folder.iterdir())


def test_a_reader_and_a_later_job_learn_the_prefix(tmp_path):
    save_steps(tmp_path, [1, 2, 3], prefix="checkpoint")
    assert relume.load(tmp_path)["w"][0] == 3
    assert relume.Run(tmp_path).path(2) == str(tmp_path / "checkpoint-2")
    assert relume.Run(tmp_path).rewind(2) == [3]
    save_steps(tmp_path, [3, 4], keep_last=2)
    assert names_in(tmp_path) == ["checkpoint-3", "checkpoint-4"]


def test_the_prefix_is_learnt_past_a_damaged_step(tmp_path):
    save_steps(tmp_path, [1, 2], prefix="checkpoint")
    (tmp_path / "checkpoint-2" / "manifest.json").write_text("{")
    assert [entry.status for entry in relume.Run(tmp_path).history()] == ["complete", "damaged"]


def test_a_checkpoint_that_no_run_saved_is_no_step(tmp_path):
    relume.save(tmp_path / "checkpoint-5", {"w": np.ones(2)})
    save_steps(tmp_path, [6, 7], keep_last=1)
    assert names_in(tmp_path) == ["checkpoint-5", "step-7"]


def test_another_tools_folders_count_as_steps_and_are_not_pruned(tmp_path):
    for step in (1, 2):
        relume.save(tmp_path / f"checkpoint-{step}" / "model.safetensors", {"w": np.ones(2)})
    run = relume.Run(tmp_path, prefix="checkpoint")
    assert run.rewind(1) == [2]
    save_steps(tmp_path, [3, 4], prefix="checkpoint", keep_last=1)
    assert relume.Run(tmp_path).steps() == [1, 4]
    assert names_in(tmp_path / "checkpoint-2") == ["model.safetensors"]


def test_any_other_prefix_is_refused(tmp_path):
    with pytest.raises(ValueError, match="'step' or 'checkpoint'"):
        relume.Run(tmp_path, prefix="../x")
