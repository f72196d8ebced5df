"""A reshaping restore from Orbax takes less than a leaf, and keeps a large chunk in a file."""

import errno
import io
import shutil
import tempfile
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import relume
from jax_support import assert_same, sharding
from relume import Source
from resident_memory import SAVED, growths_in_leaves

SPLITS = {
    "whole": ((1,), "x"),
    "halves": ((2,), "x"),
    "rows": ((8,), "x"),
    "two columns": ((2,), None, "x"),
    "columns": ((8,), None, "x"),
}
"""The sharding of the leaves that Orbax writes, which makes a chunk of each shard."""
NARROW = ["bool", "int4"]


def write(path, tree):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        checkpointer.save(path, tree)


@pytest.fixture(scope="module")
def growths(tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    relume.save(root / "ours", SAVED, format="orbax")
    for name, split in SPLITS.items():
        write(root / name, jax.device_put(SAVED, sharding(*split)))
    bits = {name: np.tile(values > 0.5, (2, 2)) for name, values in SAVED.items()}
    for dtype in NARROW:
        write(root / dtype, {name: jnp.asarray(values, dtype) for name, values in bits.items()})
    return growths_in_leaves(root)


@pytest.mark.parametrize("layout", ["ours", *SPLITS, *NARROW])
def test_extra_memory_stays_within_the_largest_leaf(growths, layout):
    assert growths[layout] < 1, growths


@pytest.fixture
def temporary_files(path, monkeypatch):
    write(path, {"w": SAVED["a"]})
    made, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: made.append(make()) or made[-1])
    return made


def assert_restored_by_columns(path):
    split = sharding((8,), None, "x")
    target = jax.ShapeDtypeStruct(SAVED["a"].shape, np.float32, sharding=split)
    assert_same(relume.restore(path, {"w": target}), {"w": SAVED["a"]})


def test_a_chunk_that_is_read_whole_needs_no_file(path, temporary_files):
    with relume.open(path) as checkpoint:
        assert_same(checkpoint.read(Source("w").T), SAVED["a"].T)
    assert not temporary_files


def test_a_large_chunk_is_decoded_to_one_file_for_all_its_parts(path, temporary_files):
    assert_restored_by_columns(path)
    assert [file.closed for file in temporary_files] == [True]


def test_closing_the_checkpoint_removes_the_file(path, temporary_files):
    with relume.open(path) as checkpoint:
        assert_same(checkpoint.read(Source("w")[:2]), SAVED["a"][:2])
        assert [file.closed for file in temporary_files] == [False]
    assert temporary_files[0].closed


def test_a_temporary_folder_with_little_room_is_left_alone(path, temporary_files, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=SAVED["a"].nbytes))
    assert_restored_by_columns(path)
    assert not temporary_files


def test_a_restore_needs_no_temporary_folder(path, temporary_files, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(path / "absent"))
    assert_restored_by_columns(path)
    assert not temporary_files


def test_a_disk_that_fills_meanwhile_does_not_fail_the_restore(path, monkeypatch):
    class Filling(io.BytesIO):
        def write(self, data):
            if self.tell():
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    write(path, {"w": SAVED["a"]})
    file = Filling()
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: file)
    assert_restored_by_columns(path)
    assert file.closed
