"""What the default format tells those who manage its checkpoints."""

import shutil

import numpy as np
import pytest

import relume
from relume.plugin import LifeCycle, Location
from run_support import leave_debris

FORMAT = next(
    spec.load()
    for backend in relume.backends().values()
    for spec in backend.formats
    if spec.name == "relume"
)


def test_a_copy_of_the_own_files_in_order_commits_with_the_last(path, tmp_path):
    relume.save(path, {"w": np.ones(3)})
    leave_debris(path)
    (path / "notes.txt").write_text("mine")
    assert isinstance(FORMAT, LifeCycle)
    names, copy = FORMAT.own_files(Location(path)), tmp_path / "copy"
    copy.mkdir()
    for name in names:
        assert not FORMAT.is_committed(Location(copy))
        shutil.copy(path / name, copy / name)
    assert len(names) == 2 and relume.open(copy).verify()


def test_debris_has_no_own_files(path):
    leave_debris(path)
    with pytest.raises(relume.NotFoundError):
        FORMAT.own_files(Location(path))
