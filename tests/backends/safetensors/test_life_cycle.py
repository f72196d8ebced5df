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


@pytest.mark.parametrize(("files", "count"), [({}, 2), ({"a": b"1", "sub/b": b"2"}, 5)])
def test_a_copy_of_the_own_files_in_order_commits_with_the_last(path, tmp_path, files, count):
    relume.save(path, {"w": np.ones(3)}, files=files)
    leave_debris(path)
    (path / "notes.txt").write_text("mine")
    assert isinstance(FORMAT, LifeCycle)
    names, copy = FORMAT.own_files(Location(path)), tmp_path / "copy"
    copy.mkdir()
    for name in names:
        assert not FORMAT.is_committed(Location(copy))
        (copy / name).parent.mkdir(exist_ok=True)
        shutil.copy(path / name, copy / name)
    assert len(names) == count and relume.open(copy).verify()


def test_debris_has_no_own_files(path):
    leave_debris(path)
    with pytest.raises(relume.NotFoundError):
        FORMAT.own_files(Location(path))
