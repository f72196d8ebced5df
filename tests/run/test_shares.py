"""The ranks of a resume verify each byte once, and each reads few of the files."""

import threading
from collections import Counter

import numpy as np
import pytest

import relume
import toy_framework
from exact_trees import data_files, flip_bit
from fault_trials.operations import intercepted
from relume.plugin import register
from thread_ranks import Job

WINDOW = 4 << 20


@pytest.fixture(autouse=True)
def toy():
    unregister = register("toy", toy_framework)
    yield
    unregister()


def sharded(rank, size, columns, value=1):
    whole = np.broadcast_to(np.uint8(value), (48, columns))
    return {name: toy_framework.shard(whole, rank, size) for name in ("a", "b", "c")}


def save(folder, size, columns):
    def work(rank, group):
        run = relume.Run(folder, group=group, background=False)
        run.save(1, sharded(rank, size, columns))

    Job(size).run(work)


def resume(folder, size, columns):
    def work(rank, group):
        return relume.Run(folder, group=group).resume(sharded(rank, size, columns, value=0))[0]

    return Job(size).errors(work)


@pytest.mark.parametrize(("saved_on", "resumed_on"), [(1, 4), (2, 3), (4, 3), (3, 2)])
def test_a_flipped_bit_is_found_wherever_it_is_before_the_target_changes(
    folder, saved_on, resumed_on
):
    columns = 100_000
    save(folder, saved_on, columns)
    for file in data_files(folder / "step-1"):
        size = file.stat().st_size
        for position in (20, *range(WINDOW, size, WINDOW), size - 1):
            flip_bit(file, position)
            with pytest.warns(UserWarning, match=f"skips the damaged step 1: .*{file.name}"):
                errors = resume(folder, resumed_on, columns)
            assert all(isinstance(e, relume.CorruptError) and not e.modified for e in errors)
            flip_bit(file, position)
    assert resume(folder, resumed_on, columns) == [None] * resumed_on


@pytest.mark.parametrize(("saved_on", "resumed_on"), [(16, 16), (16, 12), (4, 16)])
def test_each_file_is_looked_at_a_few_times_however_many_ranks_there_are(
    folder, saved_on, resumed_on
):
    save(folder, saved_on, columns=10)
    looks, lock = Counter(), threading.Lock()

    def around(operation, perform):
        with lock:
            looks[operation.name] += operation.path.endswith(".safetensors")
        return perform()

    with intercepted(folder, around):
        assert resume(folder, resumed_on, columns=10) == [None] * resumed_on
    assert saved_on <= looks["stat"] <= 2 * (saved_on + resumed_on)
    assert looks["open"] <= 3 * (saved_on + resumed_on)
