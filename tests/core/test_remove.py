"""`remove` takes relume's own files, the manifest first, and nothing else."""

import os
import pickle

import numpy as np
import pytest

import relume
from relume.plugin import Location
from run_support import DAMAGE, leave_debris, make_future

STATE = {"w": np.ones(3)}


@pytest.mark.parametrize("state", [STATE, {"step": 1}], ids=["arrays", "no data file"])
@pytest.mark.parametrize("remote", [False, True])
def test_a_checkpoint_goes_with_its_folder(path, state, remote):
    place = f"memory:/{path}" if remote else path
    relume.save(place, state)
    relume.remove(place)
    assert not Location(place).exists() and not path.exists()
    with pytest.raises(relume.NotFoundError):
        relume.remove(place)


def test_other_files_stay(path):
    relume.save(path, STATE)
    for name in ("relume-notes.txt", "model.safetensors"):
        (path / name).write_text("mine")
    relume.remove(path)
    assert sorted(os.listdir(path)) == ["model.safetensors", "relume-notes.txt"]


def test_an_interrupted_removal_leaves_no_checkpoint_and_can_be_finished(path, monkeypatch):
    def remove_only_manifests(location, remove=Location.remove):
        if location.name != "manifest.json":
            raise KeyboardInterrupt
        remove(location)

    relume.save(path, STATE)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Location, "remove", remove_only_manifests)
        relume.remove(path)
    with pytest.raises(relume.NotFoundError):
        relume.open(path)
    relume.remove(path)
    assert not path.exists()


@pytest.mark.parametrize("harm", [*DAMAGE.values(), leave_debris], ids=[*DAMAGE, "debris"])
def test_damage_and_debris_go_too(path, harm):
    relume.save(path, STATE)
    harm(path)
    relume.remove(path)
    assert not path.exists()


def test_of_a_link_only_the_link_goes(path, tmp_path):
    relume.save(path, STATE)
    (tmp_path / "latest").symlink_to(path)
    relume.remove(tmp_path / "latest")
    assert os.listdir(tmp_path) == [path.name] and relume.open(path).verify()


@pytest.mark.parametrize("name", ["state.safetensors", "state.pkl"])
def test_a_single_file_that_relume_wrote_goes(tmp_path, name):
    relume.save(tmp_path / name, STATE)
    relume.remove(tmp_path / name)
    assert not os.listdir(tmp_path)


def anothers_pickle(path):
    path.write_bytes(pickle.dumps({"step": 1}))


def anothers_manifest(path):
    path.mkdir()
    (path / "manifest.json").write_text("{}")


def a_run(path):
    relume.save(path / "step-1", STATE)


def a_later_version(path):
    relume.save(path, STATE)
    make_future(path)


def a_hub_folder(path):
    relume.save(path / "model.safetensors", STATE)


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (anothers_pickle, relume.UnsupportedError),
        (anothers_manifest, relume.UnsupportedError),
        (a_hub_folder, relume.UnsupportedError),
        (a_run, relume.NotFoundError),
        (a_later_version, relume.VersionError),
    ],
)
def test_without_proof_nothing_goes(path, tmp_path, make, error):
    make(path)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(error):
        relume.remove(path)
    assert sorted(tmp_path.rglob("*")) == before
