"""Odd but legal places for a checkpoint."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import relume
from exact_trees import assert_exact
from fault_trials.operations import intercepted, refusing

STATE = {"w": np.arange(4.0), "step": 1}


def assert_works(place):
    relume.save(place, {"w": np.zeros(1)})
    relume.save(place, STATE, overwrite=True)
    assert_exact(relume.load(place), STATE)
    assert_exact(relume.restore(place, {"w": np.zeros(4), "step": 0}), STATE)


@pytest.mark.parametrize("scheme", ["", "file://"])
@pytest.mark.parametrize(
    "name",
    [
        *("my run 1", " padded ", "größe-模型", "lr=[0.1]", "step*", "what?", "{a,b}", "100%25"),
        *("a#b", "12:30", "$HOME", "back\\slash", "new\nline", ".hidden", "-r", "x" * 255, "v1.5"),
        os.fsdecode(b"latin-\xe9"),
    ],
    ids=lambda name: ascii(name[:12]),
)
def test_a_name_means_itself(tmp_path, scheme, name):
    relume.save(tmp_path / "steps", {"step": 0})
    assert_works(f"{scheme}{tmp_path}/{name}")
    assert sorted(os.listdir(tmp_path)) == sorted([name, "steps"])
    assert relume.load(tmp_path / "steps") == {"step": 0}


@pytest.mark.parametrize(
    "spelling", ["run", "./run/", "run//", "run/.", "~/run", Path("~/run"), "sub/../run", b"run"]
)
def test_each_spelling_of_a_path_leads_to_one_place(tmp_path, monkeypatch, spelling):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    os.mkdir("sub")
    assert_works(spelling)
    assert sorted(os.listdir()) == ["run", "sub"]


def test_missing_parents_are_made(path):
    assert_works(path / "a" / "b")


def test_an_open_checkpoint_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    relume.save("run", STATE)
    checkpoint = relume.open("run")
    monkeypatch.chdir("run")
    assert_exact(checkpoint.read(), STATE)


def test_a_link_to_a_folder_stays_a_link(path, tmp_path):
    path.mkdir()
    (tmp_path / "latest").symlink_to(path)
    assert_works(tmp_path / "latest")
    assert (tmp_path / "latest").is_symlink()


def test_the_links_of_a_model_cache_are_followed_and_their_targets_spared(path, tmp_path):
    relume.save(path, STATE)
    (blobs := tmp_path / "blobs").mkdir()
    for number, file in enumerate([*path.iterdir()]):
        shutil.move(file, blobs / str(number))
        file.symlink_to(f"../blobs/{number}")
    assert_exact(relume.load(path), STATE)
    before = {blob: blob.read_bytes() for blob in blobs.iterdir()}
    relume.save(path, {"step": 2}, overwrite=True)
    assert {blob: blob.read_bytes() for blob in blobs.iterdir()} == before


def test_a_checkpoint_on_a_read_only_file_system_is_read_and_cannot_be_harmed(path):
    # Permission bits would not stop root, so the writes themselves are refused.
    def is_write(operation):
        flags = operation.arguments[0] if operation.name == "open" and operation.arguments else 0
        reads = ("stat", "listdir", "open", "read", "readall", "preadv", "close")
        return operation.name not in reads or flags & (os.O_WRONLY | os.O_RDWR)

    relume.save(path, STATE)
    with intercepted(path.parent, read_only := refusing(is_write, errno.EROFS)):
        assert relume.open(path).verify()
        assert_exact(relume.restore(path, {"w": np.zeros(4), "step": 0}), STATE)
        assert read_only.refusals == 0
        with pytest.raises(OSError, match="Read-only"):
            relume.save(path, {"step": 2}, overwrite=True)
    assert_exact(relume.load(path), STATE)


def test_a_checkpoint_that_may_not_be_read_is_not_taken_for_absent_or_damaged(path):
    relume.save(path, STATE)
    for suffix in ("checkpoint", ".json", ".safetensors"):
        denied = refusing(lambda operation, end=suffix: operation.path.endswith(end), errno.EACCES)
        with intercepted(path, denied), pytest.raises(PermissionError):
            relume.load(path)


def test_files_get_the_permissions_that_the_umask_allows(path):
    before = os.umask(0o027)
    try:
        relume.save(path, STATE)
    finally:
        os.umask(before)
    assert path.stat().st_mode & 0o777 == 0o750
    assert {file.stat().st_mode & 0o777 for file in path.iterdir()} == {0o640}
