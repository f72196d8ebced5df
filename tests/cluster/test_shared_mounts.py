"""Each rank has a mount of its own, which remembers names, their absence and sizes, as NFS does."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import mounts
import relume
from exact_trees import assert_exact, data_files, flip_bit
from fault_trials.operations import intercepted
from mounts import look_for, numbered_state
from relume.plugin import Location


@pytest.fixture
def cluster(tmp_path):
    client = mounts.nfs if "RELUME_TEST_NFS" in os.environ else mounts.bindfs
    with mounts.cluster(tmp_path, client, 2) as made:
        yield made


def names(folder):
    return sorted(os.listdir(folder))


def test_the_machines_remember_what_is_no_longer_so_and_relume_sees_past_that(cluster):
    absent, short = cluster.path / "absent", cluster.path / "short"
    cluster.on(0, short.touch)
    assert cluster.on(1, lambda: (absent.exists(), short.stat().st_size)) == (False, 0)
    cluster.on(0, lambda: (absent.touch(), short.write_text("longer")))
    assert cluster.on(1, lambda: (absent.exists(), short.stat().st_size)) == (False, 0)
    assert cluster.on(1, lambda: (Location(short).size(), Location(absent).size())) == (6, 0)


@pytest.mark.parametrize("existing", ["", "a/b", "a/b/checkpoint"])
def test_ranks_save_where_they_have_looked_before(cluster, existing):
    path = cluster.path / "a/b/checkpoint"

    (cluster.server / existing).mkdir(parents=True, exist_ok=True)
    look_for(cluster, path / "manifest.json")
    cluster.run(lambda rank, group: relume.save(path, numbered_state(1), group=group))
    saved = cluster.server / "a/b/checkpoint"
    assert len(data_files(saved)) == 2 and len(names(saved)) == 3
    for loaded in cluster.run(lambda rank, group: relume.load(path)):
        assert_exact(loaded, numbered_state(1))


def test_machines_take_turns_to_overwrite_a_checkpoint_and_its_files(cluster):
    path = cluster.path / "checkpoint"

    def files_of(number, rank):
        return {"config.json": b"c" * number, f"turn-{number % 3}/rank-{rank}": b"r" * number}

    def save(rank, group):
        files = files_of(number, rank)
        relume.save(path, numbered_state(number), files=files, overwrite=True, group=group)

    def read(rank, group):
        with relume.open(path) as checkpoint:
            assert checkpoint.verify()
            return checkpoint.read(), dict(checkpoint.files)

    for number in (1, 200, 3, 4):
        cluster.run(save, machines=[number % 2, 1 - number % 2])
        for state, files in cluster.run(read):
            assert_exact(state, numbered_state(number))
            assert files == files_of(number, 0) | files_of(number, 1)
        rest = [name for name in names(cluster.server / "checkpoint") if "relume-" not in name]
        assert rest == ["config.json", "manifest.json", f"turn-{number % 3}"]
        assert len(data_files(cluster.server / "checkpoint")) == 2


def test_a_checkpoint_that_a_machine_has_missed_is_not_overwritten_and_can_be_removed(cluster):
    path = cluster.path / "checkpoint"
    cluster.on(0, path.mkdir)
    look_for(cluster, path / "manifest.json")
    cluster.on(0, lambda: relume.save(path, numbered_state(1)))
    with pytest.raises(relume.ExistsError):
        cluster.on(1, lambda: relume.save(path, numbered_state(2)))
    assert_exact(relume.load(cluster.server / "checkpoint"), numbered_state(1))
    cluster.on(1, lambda: relume.remove(path))
    assert names(cluster.server) == []
    with pytest.raises(relume.NotFoundError):
        cluster.on(0, lambda: relume.load(path))
    cluster.on(0, lambda: relume.save(path, numbered_state(3)))
    assert_exact(cluster.on(1, lambda: relume.load(path)), numbered_state(3))


def interrupted(cluster, work, is_due, by):
    """Do some work on machine 0. Before its first operation that is due, machine 1 does other."""
    waiting = [by]

    def around(operation, perform):
        if waiting and is_due(operation):
            cluster.on(1, waiting.pop())
        return perform()

    try:
        with intercepted(cluster.path, around):
            return cluster.on(0, work)
    finally:
        assert not waiting


@pytest.mark.parametrize("at", [("write", ".safetensors"), ("link", ".pending")], ids=str)
def test_of_two_machines_that_save_at_once_one_wins_whole_and_the_other_is_told(cluster, at):
    path = cluster.path / "checkpoint"
    with pytest.raises(relume.ExistsError):
        interrupted(
            cluster,
            lambda: relume.save(path, numbered_state(1)),
            lambda operation: operation.name == at[0] and operation.path.endswith(at[1]),
            by=lambda: relume.save(path, numbered_state(2)),
        )
    assert_exact(cluster.on(0, lambda: relume.load(path)), numbered_state(2))
    assert len(Location(cluster.server / "checkpoint").listing()) == 2


@pytest.mark.parametrize(("at", "steps"), [("open", {2}), ("preadv", {1, 2})])
def test_a_resume_whose_step_another_machine_prunes_goes_on_to_the_newer_one(cluster, at, steps):
    """Unless its file is open already, and the mount lets it be read whole."""

    def save(step):
        relume.Run(cluster.path / "run", keep_last=1, background=False).save(
            step, numbered_state(step)
        )

    cluster.on(1, lambda: save(1))
    resumed = interrupted(
        cluster,
        lambda: relume.Run(cluster.path / "run").resume(numbered_state(0)),
        lambda operation: operation.name == at and operation.path.endswith(".safetensors"),
        by=lambda: save(2),
    )
    assert resumed[0] in steps
    assert_resumed([resumed], resumed[0], resumed[0])


def test_a_link_is_followed_to_where_it_leads_now(cluster, tmp_path):
    outside, latest = tmp_path / "outside", cluster.path / "latest"
    outside.symlink_to(latest)
    for number in (1, 2):
        look_for(cluster, outside, cluster.path / f"saved-{number}")
        relume.save(cluster.server / f"saved-{number}", numbered_state(number))
        (cluster.server / "latest").unlink(missing_ok=True)
        (cluster.server / "latest").symlink_to(f"saved-{number}")
        assert_exact(cluster.on(1, lambda: relume.load(outside)), numbered_state(number))


@pytest.mark.parametrize("name", ["state.safetensors", "state.pkl"])
def test_a_single_file_is_seen_as_it_is_now(cluster, name):
    path = cluster.path / name
    look_for(cluster, path)
    for size in (3, 30_000):
        state = {"w": np.arange(size)}
        cluster.on(0, lambda state=state: relume.save(path, state, overwrite=True))
        assert_exact(cluster.on(1, lambda: relume.load(path, trust=True)), state)


def train(cluster, until, *, machines=None, rewind_to=None, offset=0):
    """Give the step and the state that each rank resumed."""

    def work(rank, group):
        with relume.Run(cluster.path / "run", keep_last=2, group=group) as run:
            if rewind_to is not None:
                run.rewind(rewind_to)
            start, state = run.resume(numbered_state(0))
            for step in range(start + 1, until + 1):
                run.save(step, numbered_state(step + offset), files={f"{rank}.txt": b"x" * step})
        assert run.steps()[-1] == until
        return start, state

    return cluster.run(work, machines)


def assert_resumed(outcomes, step, number):
    for start, state in outcomes:
        assert start == step
        assert_exact(state, numbered_state(number))


def test_a_run_is_resumed_pruned_and_rewound_by_either_machine(cluster):
    folder = cluster.server / "run"
    look_for(cluster, cluster.path / "run")
    train(cluster, 1)
    look_for(cluster, *(cluster.path / f"run/step-{step}" for step in range(9)))
    look_for(cluster, cluster.path / "run/relume-rewind.json")
    assert_resumed(train(cluster, 3), 1, 1)
    assert_resumed(train(cluster, 5, machines=[1, 0]), 3, 3)
    assert names(folder) == ["step-4", "step-5"]

    assert cluster.on(0, lambda: relume.Run(cluster.path / "run").rewind(4)) == [5]
    assert_resumed(train(cluster, 5, machines=[1, 0], offset=100), 4, 4)
    assert_resumed(train(cluster, 6), 5, 105)
    assert_resumed(train(cluster, 3, rewind_to=0, machines=[1, 0]), 0, 0)
    assert_resumed(train(cluster, 8), 3, 3)
    assert names(folder) == ["step-7", "step-8"]


def test_a_run_that_was_deleted_and_begun_again_is_not_remembered(cluster):
    train(cluster, 2)
    shutil.rmtree(cluster.server / "run")
    assert_resumed(train(cluster, 2, offset=100), 0, 0)
    assert_resumed(train(cluster, 2, machines=[1, 0]), 2, 102)


def test_the_ranks_fall_back_together_from_damage_and_replace_it(cluster):
    train(cluster, 2)
    flip_bit(data_files(cluster.server / "run/step-2")[1], -1)
    with pytest.warns(UserWarning, match="skips the damaged step 2"):
        assert_resumed(train(cluster, 2, offset=100), 1, 1)
    assert_resumed(train(cluster, 2, machines=[1, 0]), 2, 102)


TAKE_OVER = """
import sys, relume
with relume.Run(sys.argv[1], keep_last=2) as run:
    run.save(run.resume({"job": ""})[0] + 1, {"job": "newer"})
"""


def test_a_newer_job_on_another_machine_fences_off_the_older(cluster):
    folder = cluster.path / "run"
    older = relume.Run(folder, keep_last=2, background=False)
    cluster.on(0, lambda: older.save(1, {"job": "older"}))
    look_for(cluster, folder / "step-2")
    cluster.on(1, lambda: subprocess.run([sys.executable, "-c", TAKE_OVER, folder], check=True))
    with pytest.raises(relume.ExistsError, match="newer job"):
        cluster.on(0, lambda: older.save(3, {"job": "older"}))
    assert names(cluster.server / "run") == ["step-1", "step-2"]


def test_the_claim_of_a_job_on_another_machine_is_heeded(cluster):
    folder = cluster.path / "run"
    older = relume.Run(folder, background=False)
    cluster.on(0, lambda: older.save(1, {"job": "older"}))
    cluster.on(1, (folder / f".relume-saving-2-{2**63}-abc").touch)
    with pytest.raises(relume.ExistsError, match="newer job"):
        cluster.on(0, lambda: older.save(2, {"job": "older"}))


def test_a_step_that_is_pruned_while_a_file_of_it_is_open_goes_once_that_is_closed(cluster):
    def work():
        with relume.Run(cluster.path / "run", keep_last=1, background=False) as run:
            run.save(1, numbered_state(1))
            with open(data_files(cluster.path / "run/step-1")[0], "rb"):
                run.save(2, numbered_state(2))
                assert run.steps() == [2] and run.resume(numbered_state(0))[0] == 2
            run.save(3, numbered_state(3))

    cluster.on(0, work)
    assert names(cluster.server / "run") == ["step-3"]


def test_an_fsdp2_job_is_killed_on_four_machines_and_resumed_on_three(tmp_path):
    # The other tests also run where importing torch is slow.
    from fsdp_job import assert_resumes_exactly

    with mounts.cluster(tmp_path, mounts.bindfs, 4) as cluster:
        assert_resumes_exactly([cluster.path / "run"] * 4, tmp_path, cluster.enter)
    assert names(cluster.server / "run") == ["step-5", "step-6"]
