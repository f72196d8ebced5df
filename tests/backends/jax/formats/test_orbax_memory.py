"""The memory that a reshaping restore takes from Orbax. tracemalloc cannot see TensorStore's."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import relume
from clean_process import in_clean_process
from format_support import RESHAPINGS
from relume import Source

SIDE = 1536
SAVED = {name: np.random.default_rng(ord(name)).random((SIDE, SIDE), np.float32) for name in "abc"}
SPLITS = {
    "whole": ((1,), "x"),
    "halves": ((2,), "x"),
    "rows": ((8,), "x"),
    "columns": ((8,), None, "x"),
}
"""The sharding of the leaves that Orbax writes, which makes a chunk of each shard."""


def resident_bytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def growth_in_leaves(folder, steps, dtype):
    expected = steps(np, [*SAVED.values()]).astype(dtype)
    target = {"x": np.ones(expected.shape, dtype)}
    options = {"sources": {"x": steps(Source, [*map(Source, SAVED)])}, "cast": True}
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again.
    before = resident_bytes("VmRSS")
    relume.restore(folder, target, **options)
    growth = resident_bytes("VmHWM") - before
    assert np.array_equal(target["x"], expected)
    return growth / SAVED["a"].nbytes


def measure(root):
    growths = {}
    for folder in root.iterdir():
        relume.load(folder)  # The libraries load their code and start their threads.
        growths[folder.name] = max(growth_in_leaves(folder, *case) for case in RESHAPINGS)
    return growths


@pytest.fixture(scope="module")
def growths(tmp_path_factory):
    if not os.access("/proc/self/clear_refs", os.W_OK):
        pytest.skip("the peak is measured through /proc")
    import jax
    import orbax.checkpoint as ocp

    from jax_support import sharding

    root = tmp_path_factory.mktemp("layouts")
    relume.save(root / "ours", SAVED, format="orbax")
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        for name, split in SPLITS.items():
            checkpointer.save(root / name, jax.device_put(SAVED, sharding(*split)))
    with pytest.MonkeyPatch.context() as patch:
        # Otherwise glibc keeps what each of TensorStore's threads has freed.
        patch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
        return in_clean_process(measure, root)


@pytest.mark.parametrize(
    ("layout", "leaves"),
    [("ours", 1), ("rows", 1), ("halves", 1.3), ("columns", 1.4), ("whole", 1.3)],
)
def test_extra_memory_follows_the_chunks(growths, layout, leaves):
    assert growths[layout] < leaves, growths
