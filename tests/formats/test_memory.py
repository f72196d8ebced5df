"""A reshaping restore takes less extra memory than the largest leaf that it reads."""

import io
import pickle
import tracemalloc
import zipfile
from functools import partial
from unittest import mock

import flax.serialization
import h5py
import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.distributed.checkpoint as dcp

import relume
from exact_trees import flip_bit
from format_support import RESHAPINGS
from relume import Source

SIDE = 1024
SAVED = {name: np.random.default_rng(0).random((SIDE, SIDE), np.float32) for name in "abc"}
LEAF_BYTES = SAVED["a"].nbytes


def tensors():
    return {name: torch.from_numpy(values) for name, values in SAVED.items()}


def by_numpy(path):
    with path.open("wb") as file:
        np.savez(file, **SAVED)


def by_flax(path):
    path.write_bytes(flax.serialization.to_bytes(SAVED))


def by_flax_in_chunks(path):
    with mock.patch.object(flax.serialization, "MAX_CHUNK_SIZE", LEAF_BYTES // 3):
        by_flax(path)


def as_keras_weights(path, **options):
    with h5py.File(path, "w") as file:
        file.create_group("vars")
        for name, values in SAVED.items():
            file.create_dataset(name, data=values, **options)


def as_keras_archive(path):
    as_keras_weights(weights := io.BytesIO())
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("metadata.json", '{"keras_version": "3"}')
        archive.writestr("model.weights.h5", weights.getvalue())


OWN = ["pickle", "safetensors", "torch", "dcp"]
WRITERS = {name: partial(relume.save, state=SAVED, format=name) for name in OWN} | {
    "pickle.dump": lambda path: path.write_bytes(pickle.dumps(SAVED)),
    "save_file": partial(safetensors.numpy.save_file, SAVED),
    "torch.save": lambda path: torch.save(tensors(), path),
    "dcp.save": lambda path: dcp.save(tensors(), checkpoint_id=path),
    "numpy.savez": by_numpy,
    "flax": by_flax,
    "flax in chunks": by_flax_in_chunks,
    ".weights.h5": as_keras_weights,
    "compressed HDF5": partial(as_keras_weights, compression="lzf"),
    ".keras": as_keras_archive,
}


def restore_and_measure(path, steps, dtype):
    expected = steps(np, [*SAVED.values()]).astype(dtype)
    target = {"x": np.zeros(expected.shape, dtype)}
    options = {"sources": {"x": steps(Source, [*map(Source, SAVED)])}, "cast": True}
    assert relume.check(path, target, **options)  # It imports the format too.
    tracemalloc.start()
    try:
        relume.restore(path, target, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(target["x"], expected)
    return peak


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("writer", WRITERS)
def test_extra_memory_stays_within_the_largest_leaf(path, writer):
    WRITERS[writer](path)
    assert max(restore_and_measure(path, *case) for case in RESHAPINGS) < LEAF_BYTES


@pytest.mark.parametrize("format", OWN)
def test_a_slice_is_verified_with_all_of_its_leaf(path, format):
    relume.save(path, {"a": SAVED["a"]}, format=format)
    file = path / "__0_0.distcp" if format == "dcp" else path
    with relume.open(path) as before:
        assert np.array_equal(before.read(Source("a")[:2]), SAVED["a"][:2])
        flip_bit(file, LEAF_BYTES // 2)
        with relume.open(path) as after:
            for _ in range(2):
                with pytest.raises(relume.CorruptError):
                    after.read(Source("a")[:2])
        if format != "torch":
            with pytest.raises(relume.CorruptError):
                before.verify()
