"""The default format: its files, its blocks, its checksums and its use of memory."""

import json
import os
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import deserialize, safe_open

import relume
from clean_process import in_clean_process
from exact_trees import assert_exact, data_files, flip_bit
from fault_trials.operations import bytes_read
from relume.plugin import Array, Box
from thread_ranks import Job

BLOCK = 4 << 20


class Part(Array):
    """Some boxes of a larger array."""

    distributed = True

    def __init__(self, whole, *boxes):
        super().__init__(whole.shape, whole.dtype, whole)
        self.boxes = boxes

    def get(self, box):
        return self.value[box.slices()]

    buffer = get


def test_a_checkpoint_is_a_manifest_and_files_that_the_safetensors_library_opens(path):
    state = {"flags": np.array([True, False, True]), "w": np.ones((2, 3), "f4"), "n": np.array(7)}
    relume.save(path, {"model": state, "step": 1})
    [file] = data_files(path)
    assert {*os.listdir(path)} == {"manifest.json", file.name}
    assert json.loads((path / "manifest.json").read_text())["version"] == 1
    with safe_open(file, "numpy") as opened:
        assert_exact({name: opened.get_tensor(f"model/{name}") for name in state}, state)


def test_the_file_of_each_rank_is_valid_whatever_the_dtypes_and_names(path):
    kinds = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4, "c16", ">f4", "i1", "f8"]
    whole = np.arange(6).reshape(2, 3)

    def save(rank, group):
        state = {str(kind): Part(whole.astype(kind), Box((rank, 0), (1, 3))) for kind in kinds}
        odd = {"__metadata__": np.ones(1), '\udc80"': np.ones(1), "empty": np.ones(0)}
        relume.save(path, state | odd | {"own": np.full(1, rank)}, group=group)

    Job(2).run(save)
    assert len(data_files(path)) == 2
    stored = [
        bytes(t["data"]) for file in data_files(path) for _, t in deserialize(file.read_bytes())
    ]
    assert all(row.tobytes() in stored for kind in kinds for row in whole.astype(kind))


def test_the_manifest_is_strict_json(path):
    relume.save(path, {"values": [float("nan"), float("inf"), 2**100, "\udc80", b"\xff"]})
    assert json.loads((path / "manifest.json").read_text("utf-8"), parse_constant=pytest.fail)


def test_the_names_of_data_files_are_unique_to_one_save(path):
    names = set()
    for _ in range(3):
        relume.save(path, {"w": np.ones(2)}, overwrite=True)
        names.update(data_files(path))
    assert len(names) == 3 and len(data_files(path)) == 1


@pytest.mark.parametrize("extra", [-4097, -4096, -4095, 0, 1])
def test_sizes_around_the_end_of_a_block_come_back(path, extra):
    state = {"big": np.resize(np.arange(251, dtype="u1"), BLOCK + extra), "next": np.ones(3, "u1")}
    relume.save(path, state)
    assert_exact(relume.load(path), state)


class TestLargeLeaf:
    WHOLE = np.arange(7 * 331 * 1823, dtype="i4").reshape(7, 331, 1823)

    @pytest.fixture(scope="class")
    @classmethod
    def saved(cls, tmp_path_factory):
        path = tmp_path_factory.mktemp("large") / "checkpoint"
        halves = [Box((0, 0, 0), (7, 200, 1823)), Box((0, 200, 0), (7, 131, 1823))]
        state = {"small": np.ones(4), "whole": cls.WHOLE, "cut": Part(cls.WHOLE, *halves)}
        relume.save(path, state)
        return path

    @settings(max_examples=15)
    @given(st.tuples(*(st.sets(st.integers(0, n), min_size=2, max_size=2) for n in WHOLE.shape)))
    def test_any_box_is_read_exactly(self, saved, ends):
        box = Box(tuple(map(min, ends)), tuple(max(pair) - min(pair) for pair in ends))
        target = {name: np.zeros_like(self.WHOLE) for name in ("whole", "cut")}
        relume.restore(saved, {name: Part(values, box) for name, values in target.items()})
        for values in target.values():
            assert np.array_equal(values[box.slices()], self.WHOLE[box.slices()])
            assert np.count_nonzero(values) <= box.size

    def test_only_the_blocks_that_are_needed_are_read(self, saved):
        row = Part(np.zeros_like(self.WHOLE), Box((3, 5, 0), (1, 1, 1823)))
        assert bytes_read(saved, lambda: relume.open(saved).leaves) == 0
        assert 0 < bytes_read(saved, lambda: relume.open(saved).read("small")) < 16_384
        assert 0 < bytes_read(saved, lambda: relume.restore(saved, {"whole": row})) < 1.1 * BLOCK

    def test_verify_reads_every_byte(self, saved):
        size = data_files(saved)[0].stat().st_size
        assert size <= bytes_read(saved, relume.open(saved).verify) < 1.01 * size

    def test_a_strided_target_of_another_dtype_is_filled_across_blocks(self, saved):
        target = np.zeros(self.WHOLE.shape[::-1], "f8").T
        relume.restore(saved, {"cut": target}, cast=True)
        assert np.array_equal(target, self.WHOLE)

    @pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="the cache cannot be dropped")
    def test_a_cold_read_is_exact_and_verified(self, saved):
        def load_cold():
            with open(data_files(saved)[0], "rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return relume.load(saved)

        state = load_cold()
        assert np.array_equal(state["whole"], self.WHOLE)
        assert np.array_equal(state["cut"], self.WHOLE)
        flip_bit(data_files(saved)[0], 2 * BLOCK)
        try:
            with pytest.raises(relume.CorruptError, match="whole"):
                load_cold()
        finally:
            flip_bit(data_files(saved)[0], 2 * BLOCK)


HARM = {
    "first bit": lambda file: flip_bit(file, 0),
    "middle bit": lambda file: flip_bit(file, file.stat().st_size // 2),
    "last bit": lambda file: flip_bit(file, -1),
    "cut by a byte": lambda file: os.truncate(file, file.stat().st_size - 1),
    "emptied": lambda file: os.truncate(file, 0),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "lengthened": lambda file: file.write_bytes(file.read_bytes() + b"x"),
    "deleted": lambda file: file.unlink(),
    "made a folder": lambda file: file.unlink() or file.mkdir(),
}


@pytest.mark.parametrize("harm", HARM)
@pytest.mark.parametrize("pattern", ["manifest.json", "*.safetensors"])
def test_damage_to_any_file_names_it(path, pattern, harm):
    relume.save(path, {"weights": np.ones(4)})
    [file] = path.glob(pattern)
    HARM[harm](file)
    uses = (relume.load, lambda p: relume.open(p).verify(), lambda p: relume.restore(p, None))
    for use in uses:
        with pytest.raises(relume.CorruptError, match=file.name) as caught:
            use(path)
        if pattern != "manifest.json" and harm in ("last bit", "cut by a byte", "deleted"):
            assert "weights" in str(caught.value)


@pytest.mark.parametrize("state", [{"step": 1}, {"w": np.ones(1)}], ids=["plain", "arrays"])
def test_no_byte_of_a_manifest_can_change_unnoticed(path, state):
    relume.save(path, state)
    (path / "notes.txt").write_text("")
    manifest = path / "manifest.json"
    for position in range(manifest.stat().st_size):
        flip_bit(manifest, position, position % 8)
        with pytest.raises((relume.CorruptError, relume.VersionError), match=r"manifest\.json"):
            relume.load(path)
        flip_bit(manifest, position, position % 8)


def test_the_data_file_of_another_save_is_not_accepted(path, tmp_path):
    relume.save(path, {"w": np.ones(4)})
    relume.save(tmp_path / "other", {"w": np.zeros(4)})
    data_files(tmp_path / "other")[0].replace(data_files(path)[0])
    with pytest.raises(relume.CorruptError):
        relume.load(path)


def test_an_array_that_changes_during_the_save_still_matches_its_checksums(path):
    class Restless(Array):
        def get(self, box):
            self.value += 1
            return self.value[box.slices()]

    relume.save(path, Restless((4,), np.dtype("f8"), np.zeros(4)))
    assert relume.open(path).verify()


def peak_growth(path):
    """Give the growth of the process, in bytes, as it saves and restores a state of 256 MiB."""

    def peak():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if "VmHWM" in line)

    state = {"dense": np.ones(1 << 25, "f4"), "strided": np.ones((1 << 13, 1 << 13), "u2")[::-1]}
    before = peak()
    relume.save(path, state)
    relume.restore(path, state)
    relume.open(path).verify()
    return peak() - before


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="needs Linux")
def test_saving_and_restoring_make_no_second_copy(path):
    assert in_clean_process(peak_growth, path) < 64 << 20
    data_files(path)[0].unlink()


def test_a_hundred_saves_leave_no_growth(path):
    def cycle(times):
        for _ in range(times):
            relume.save(path, {"w": np.ones(10_000)}, overwrite=True, group=False)
            relume.restore(path, {"w": np.zeros(10_000)}, group=False)
        return tracemalloc.get_traced_memory()[0], len(os.listdir("/dev/fd"))

    cycle(1)
    tracemalloc.start()
    try:
        (memory, descriptors), (memory_after, descriptors_after) = cycle(1), cycle(100)
    finally:
        tracemalloc.stop()
    # Nor may arrays wait for the cycle collector, which knows nothing of their size.
    assert memory_after - memory < 400_000 and descriptors_after <= descriptors
