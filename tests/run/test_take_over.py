"""Folders that hold something other than a run's own steps."""

import os
import shutil
import warnings

import numpy as np
import pytest

import relume
from exact_trees import files_in
from run_support import fill, leave_debris, resumed, state_of
from thread_ranks import Job

pytestmark = pytest.mark.filterwarnings("error::relume.InexactWarning")


def by_orbax(folder, steps, **options):
    import orbax.checkpoint as ocp

    with ocp.CheckpointManager(folder, options=ocp.CheckpointManagerOptions(**options)) as manager:
        for step in steps:
            manager.save(step, args=ocp.args.StandardSave({"w": np.full(100, step)}))


def by_orbax_with_prefix(folder, steps):
    by_orbax(folder, steps, step_prefix="checkpoint", step_format_fixed_length=6)


def by_tf(folder, steps):
    import tensorflow as tf

    w = tf.Variable(np.zeros(100, int))
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(w=w), str(folder), max_to_keep=None)
    for step in steps:
        w.assign(np.full(100, step))
        manager.save(checkpoint_number=step)


def by_dcp(folder, steps):
    import torch
    import torch.distributed.checkpoint as dcp

    for step in steps:
        with warnings.catch_warnings(action="ignore"):
            dcp.save({"w": torch.full((100,), step)}, checkpoint_id=folder / f"step-{step}")


def by_flax(folder, steps):
    import flax
    from flax.training import checkpoints

    with flax.config.temp_flip_flag("use_orbax_checkpointing", False):
        for step in steps:
            checkpoints.save_checkpoint(folder, weights(step), step, keep=len(steps))


def weights(value):
    return {"w": np.full(100, value)}


def step_and_value(run, **options):
    step, state = run.resume(weights(0), **options)
    return step, *{*state["w"]}


@pytest.mark.parametrize(
    ("write", "format"),
    [
        (by_orbax, "orbax"),
        (by_orbax_with_prefix, "orbax"),
        (by_tf, "tf"),
        (by_dcp, "dcp"),
        (by_flax, "flax"),
    ],
)
def test_a_managers_folder_goes_on_and_its_steps_are_never_pruned(folder, write, format):
    write(folder, [9, 10, 20])
    theirs = files_in(folder)
    with relume.Run(folder, keep_last=1) as run:
        assert [(s.step, s.status, s.format) for s in run.history()] == [
            (step, "complete", format) for step in (9, 10, 20)
        ]
        assert run.latest() == 20 and step_and_value(run) == (20, 20)
        assert relume.load(folder)["w"][0] == 20 and relume.load(run.path(9))["w"][0] == 9
        with pytest.raises(relume.ExistsError):
            run.save(15, weights(15))
        run.save(21, weights(21))
        run.save(22, weights(22))
    assert run.steps() == [9, 10, 20, 22] and step_and_value(run) == (22, 22)
    assert relume.restore(folder, weights(0))["w"][0] == 22
    assert theirs.items() <= files_in(folder).items()

    assert run.rewind(9) == [10, 20, 22] and relume.load(folder)["w"][0] == 9
    with run, warnings.catch_warnings(action="ignore"):
        run.save(10, weights(-10))
    assert run.steps() == [9, 10] and step_and_value(run) == (10, -10)
    assert {*theirs.values()} <= {*files_in(folder).values()}


def test_an_unfinished_orbax_save_is_passed_over_in_silence(folder):
    by_orbax(folder, [1, 2])
    os.rename(folder / "2", folder / "2.orbax-checkpoint-tmp-0")
    assert step_and_value(relume.Run(folder)) == (1, 1)


def test_an_unfinished_dcp_save_is_named_and_does_not_block_its_number(folder):
    by_dcp(folder, [1, 2])
    (folder / "step-2/.metadata").unlink()
    with relume.Run(folder) as run:
        with pytest.warns(relume.InexactWarning, match=r"from step 1.*'step-2' \(dcp\)"):
            assert step_and_value(run) == (1, 1)
        with pytest.warns(UserWarning, match="moves to step-2.aside-1"):
            run.save(2, weights(2))
    assert step_and_value(run) == (2, 2) and os.listdir(folder / "step-2.aside-1")


def test_a_tf_manager_that_went_back_is_followed(folder):
    by_tf(folder, [1, 5])
    by_tf(folder, [2])
    with pytest.warns(relume.InexactWarning, match="ckpt-5"):
        assert step_and_value(relume.Run(folder)) == (2, 2)


def test_a_number_that_may_count_saves_is_warned_of_and_the_advice_works(folder):
    import tensorflow as tf

    count = tf.Variable(0)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(count=count), str(folder), 5)
    for _ in range(2):
        count.assign_add(100)
        manager.save()
    with relume.Run(folder) as run:
        with pytest.warns(relume.InexactWarning, match="step 2.*may count saves"):
            state = run.resume({"count": tf.Variable(0)})[1]
        run.save(int(state["count"]) + 1, state)
        assert run.resume(state)[0] == 201


def test_a_job_saves_on_below_another_tools_damaged_step(folder):
    by_dcp(folder, [1, 5])
    (folder / "step-5/__0_0.distcp").write_bytes(b"")
    (folder / "step-1").rename(folder / "iter_1"), (folder / "step-5").rename(folder / "iter_5")
    with relume.Run(folder, keep_last=1) as run:
        with pytest.warns(UserWarning, match="skips the damaged step 5"):
            assert step_and_value(run) == (1, 1)
        for step in range(2, 7):
            run.save(step, weights(step))
    assert run.steps() == [1, 5, 6]


def test_generators_that_the_old_tool_did_not_save_are_warned_of_once(folder):
    by_dcp(folder, [1])
    state = weights(0) | {"rng": relume.RNG()}
    with relume.Run(folder) as run:
        with pytest.warns(relume.InexactWarning, match="holds no rng"):
            run.resume(state)
        run.save(2, state)
        drawn = np.random.random()
        assert run.resume(state)[0] == 2 and np.random.random() == drawn


def test_a_program_may_save_with_both_tools_while_it_moves_over(folder):
    with relume.Run(folder) as run:
        for step in (1, 2):
            by_orbax(folder, [step])
            run.save(step, weights(-step))
    assert step_and_value(run) == (2, -2)


@pytest.mark.parametrize("name", ["model_500.pkl", "checkpoint-500/model.safetensors", "a/step-5"])
def test_what_cannot_be_taken_over_is_named_and_the_advice_works(folder, name):
    relume.save(folder / name, weights(500))
    with relume.Run(folder) as run:
        with pytest.warns(relume.InexactWarning, match=f"step 0.*'{name.partition('/')[0]}'"):
            assert step_and_value(run) == (0, 0)
        run.save(500, relume.restore(folder / name, weights(0)))
        assert step_and_value(run) == (500, 500)


def test_two_series_are_not_guessed_between(folder):
    by_orbax(folder, [1], step_prefix="best")
    by_orbax(folder, [2], step_prefix="last")
    with pytest.warns(relume.InexactWarning, match="'best_1'.*'last_2'"):
        assert step_and_value(relume.Run(folder)) == (0, 0)


def test_a_store_names_the_steps_that_can_be_read_only_from_a_disk(folder):
    import fsspec

    by_tf(folder, [5])
    fsspec.filesystem("memory").put(str(folder), str(folder), recursive=True)
    with pytest.warns(relume.InexactWarning, match=r"'ckpt-5.*\(tf\)"):
        relume.Run(f"memory:/{folder}").resume(weights(0))


def test_logs_are_no_checkpoints(folder):
    leave_debris(folder / "step-1")
    for name in ("config.json", "events.out.tfevents.17", "42"):
        (folder / name).write_text("{}")
    assert resumed(relume.Run(folder)) == 0


def copy_without_manifests(folder, steps):
    source = folder.with_name("source")
    fill(source, steps)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("manifest.json"))
    return source


def test_a_copy_that_lacks_its_manifests_is_refused_and_can_be_completed(folder):
    source = copy_without_manifests(folder, [1, 2])
    before, run = files_in(folder), relume.Run(folder, keep_last=1)
    for call in (resumed, lambda run: run.save(1, state_of(1))):
        with pytest.raises(relume.CorruptError, match="no manifest: 1, 2"):
            call(run)
    assert files_in(folder) == before
    shutil.copytree(source, folder, dirs_exist_ok=True)
    assert resumed(run) == 2


def test_one_step_with_no_manifest_blocks_no_job_and_keeps_its_data(folder):
    copy_without_manifests(folder, [2])
    data = {*files_in(folder).values()}
    with pytest.warns(relume.InexactWarning, match="'step-2' .data with no manifest"):
        assert resumed(relume.Run(folder)) == 0
    with pytest.warns(UserWarning, match="moves to"):
        run = fill(folder, [1, 2, 3], keep_last=1)
    assert resumed(run) == 3 and data <= {*files_in(folder).values()}


def test_one_step_with_no_manifest_outlasts_retention_and_can_be_completed(folder):
    source = copy_without_manifests(folder, [2])
    for step in (10, 20, 30):
        run = fill(folder, [step], keep_last=1)
    shutil.copytree(source, folder, dirs_exist_ok=True)
    assert run.steps() == [2, 30] and relume.load(run.path(2))["w"][0] == 2


def test_a_run_stands_for_its_newest_step_and_not_for_a_loose_file(folder):
    run = fill(folder, [9, 10])
    leave_debris(run.path(11))
    assert relume.check(folder, state_of(0)).ok and relume.load(folder)["n"] == 10
    relume.save(folder / "model.safetensors", weights(0))
    with pytest.warns(UserWarning, match="newest step is read, 'step-10'"):
        assert relume.open(folder).path == run.path(10)
    with pytest.raises(relume.Error):
        relume.remove(folder)
    assert run.steps() == [9, 10]


def test_another_formats_reader_verifies_a_share_on_each_rank(path, monkeypatch):
    by_orbax(path, [5])
    shares = []

    def verify_share(self, rank, ranks):
        shares.append((rank, ranks))
        return []

    def work(rank, group):
        return relume.Run(path, group=group).resume({"w": np.zeros(100, int)})[0]

    monkeypatch.setattr(relume.plugin.Reader, "verify_share", verify_share, raising=False)
    assert Job(2).run(work) == [5, 5] and sorted(shares) == [(0, 2), (1, 2)]
