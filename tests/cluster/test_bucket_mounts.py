"""A bucket that is mounted as a folder: rclone in its default mode, and stand-ins for others."""

import errno
import os

import numpy as np
import pytest
import torch

import mounts
import relume
from exact_trees import assert_exact
from fault_trials.operations import intercepted
from mounts import numbered_state


@pytest.fixture
def cluster(tmp_path):
    with mounts.cluster(tmp_path, mounts.rclone, 2) as made:
        yield made


def test_a_checkpoint_is_whole_in_the_bucket_when_its_save_returns(cluster):
    path, stored = cluster.path / "checkpoint", cluster.server / "checkpoint"
    for number in (1, 2):
        state = {"w": np.arange(3_000_000) + number}
        files = {"config.json": b"{}" * number, "empty": b"", f"{number}/notes": b"n"}
        cluster.on(
            0,
            lambda state=state, files=files: relume.save(path, state, files=files, overwrite=True),
        )
        with relume.open(stored) as checkpoint:
            assert checkpoint.verify() and dict(checkpoint.files) == files
        assert_exact(cluster.on(0, lambda: relume.load(path)), state)
    with pytest.raises(relume.ExistsError):
        cluster.on(0, lambda: relume.save(path, state))
    cluster.on(0, lambda: relume.remove(path))
    assert os.listdir(cluster.server) == []


def test_the_ranks_of_one_machine_save_prune_rewind_and_resume(cluster):
    def work(rank, group):
        with relume.Run(cluster.path / "run", keep_last=2, group=group) as run:
            for step in (1, 2, 3):
                run.save(step, numbered_state(step))
            run.rewind(2)
            assert run.resume(numbered_state(0))[0] == 2
            run.save(3, numbered_state(103))
            return run.resume(numbered_state(0))

    for step, state in cluster.run(work, machines=[0, 0]):
        assert step == 3
        assert_exact(state, numbered_state(103))
    assert sorted(os.listdir(cluster.server / "run")) == ["step-2", "step-3"]


@pytest.mark.parametrize("format", ["safetensors", "pickle", "dcp"])
def test_other_formats_are_saved(cluster, format):
    state = {"w": torch.arange(3_000_000.0)}
    cluster.on(0, lambda: relume.save(cluster.path / "saved", state, format=format))
    assert np.array_equal(relume.load(cluster.server / "saved", trust=True)["w"], state["w"])
    assert os.listdir(cluster.server) == ["saved"]


@pytest.mark.parametrize("format", ["torch", "orbax"])
def test_a_format_that_goes_back_in_its_files_names_the_remedy(cluster, format):
    path, state = cluster.path / "saved", {"w": torch.ones(3)}
    with pytest.raises(relume.UnsupportedError, match="default format, to its s3:// or gs://"):
        cluster.on(0, lambda: relume.save(path, state, format=format))
    assert not list(cluster.server.glob("saved"))


@pytest.mark.parametrize("has_looked", [False, True])
def test_machines_whose_listings_stay_are_told_early_to_use_the_url(cluster, has_looked):
    folder, created = cluster.path / "run", []
    cluster.on(0, lambda: relume.Run(folder, background=False).save(1, numbered_state(1)))
    if has_looked:
        mounts.look_for(cluster, folder / "step-1")

    def work(rank, group):
        relume.Run(folder, keep_last=1, background=False, group=group).save(2, numbered_state(2))

    def around(operation, perform):
        if operation.name == "create":
            created.append(operation.path)
        return perform()

    with intercepted(folder, around):
        errors = cluster.errors(work)
    for error in errors:
        assert isinstance(error, relume.GroupError) and "s3:// or gs://" in str(error)
    assert created and not any(path.endswith(".safetensors") for path in created)
    assert not list(cluster.server.glob("run/step-2/*"))
    assert_exact(relume.load(cluster.server / "run"), numbered_state(1))


def documented(*, refused):
    """Stand in for what gcsfuse and Mountpoint document, on top of any FUSE mount.

    A file is seen only once it is closed, and is written by one stream, from its start.
    """
    being_written = {}

    def around(operation, perform):
        name, path, arguments = operation
        around.operations.append(operation)
        if name in refused:
            raise OSError(refused[name], os.strerror(refused[name]))
        if name == "create":
            being_written[path] = 0
        elif name == "close":
            being_written.pop(path, None)
        elif name == "write":
            assert arguments[1] == being_written[path]
            being_written[path] += len(arguments[0])
        elif path in being_written and name not in ("fsync", "flock"):
            raise FileNotFoundError(errno.ENOENT, "not yet in the bucket", path)
        return perform()

    around.operations = []
    return around


@pytest.fixture
def fuse(tmp_path):
    with mounts.cluster(tmp_path, mounts.bindfs, 2) as made:
        yield made


def test_ranks_save_on_a_mount_like_gcsfuse_which_hides_open_files(fuse):
    path, state = fuse.path / "checkpoint", {"a": np.arange(2e6), "b": np.arange(2e6)}

    def save(rank, group):
        for _ in range(2):
            relume.save(path, state, files={f"{rank}": b"x"}, overwrite=True, group=group)

    with intercepted(fuse.path, documented(refused={"link": errno.ENOSYS})):
        fuse.run(save)
    assert_exact(relume.load(fuse.server / "checkpoint"), state)


@pytest.mark.parametrize("deletes", [{}, {"unlink": errno.EPERM}], ids=["deletes", "keeps"])
def test_a_mount_like_mountpoint_which_cannot_rename_refuses_before_any_data(fuse, deletes):
    relume.Run(fuse.server / "run", background=False).save(1, numbered_state(1))
    system = documented(
        refused=dict.fromkeys(["link", "rename", "replace"], errno.ENOSYS) | deletes
    )

    def work(rank, group):
        run = relume.Run(fuse.path / "run", keep_last=1, background=False, group=group)
        assert run.resume(numbered_state(0))[0] == 1
        run.save(2, numbered_state(2))

    with intercepted(fuse.path, system):
        errors = fuse.errors(work)
    for error in errors:
        assert isinstance(error, relume.UnsupportedError) and "s3:// or gs://" in str(error)
    created = [each.path for each in system.operations if each.name == "create"]
    assert created and not any(path.endswith(".safetensors") for path in created)
    step, state = relume.Run(fuse.server / "run").resume(numbered_state(0))
    assert step == 1
    assert_exact(state, numbered_state(1))
