"""What a background save copies, and the memory that it copies to."""

import mmap
import os
import sys
import threading
import tracemalloc
from unittest import mock

import numpy as np
import pytest

import relume
from exact_trees import assert_exact, damage
from fault_trials.operations import bytes_read
from relume.plugin import Array
from relume_safetensors._formats.relume import writer
from run_support import adapted
from thread_ranks import Job

pytestmark = pytest.mark.usefixtures("without_waiting_for_the_disk")
LINUX = pytest.mark.skipif(sys.platform != "linux", reason="counts Linux's page faults")


class Counted(Array):
    """An array that counts the bytes that are asked of it."""

    def __init__(self, values, **attributes):
        super().__init__(values.shape, values.dtype, values)
        self.asked = 0
        vars(self).update(attributes)

    def get(self, box):
        self.asked += box.size * self.dtype.itemsize
        return self.value[box.slices()]


class OnDevice(Counted):
    """Its copies happen only when they are waited for, and it sums its own values."""

    def start_copy(self, box, out):
        return lambda: np.copyto(out, self.get(box))

    def start_fingerprint(self, box):
        return lambda: int(self.value[box.slices()].view(np.uint32).sum())


def test_replicas_cost_one_host_copy_in_all(folder):
    state = {f"w{i}": np.full(1 << 17, i) for i in range(16)}

    def work(rank, group):
        run = relume.Run(folder, group=group)
        run.save(1, state)
        run.wait()
        return run

    relume.save(folder.with_name("imports"), {})
    tracemalloc.start()
    try:
        runs = Job(4).run(work)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 1 < held / (16 << 20) < 1.15
    assert_exact(relume.load(runs[0].path(1)), state)


@pytest.mark.parametrize("kind", [Counted, OnDevice])
def test_copies_that_differ_in_one_element_are_each_saved_as_they_were_at_the_call(folder, kind):
    def values(rank):
        return np.where(np.arange(1 << 18) == 77_777, rank, 5.0)

    def work(rank, group):
        state = {"own": kind(values(rank)), "same": kind(values(9))}
        with relume.Run(folder, group=group) as run:
            run.save(1, state)
            for array in state.values():
                array.value.fill(-1)
        target = {name: np.zeros(1 << 18) for name in state}
        assert_exact(run.resume(target)[1], {"own": values(rank), "same": values(9)})
        return state["same"].asked

    asked = Job(2).run(work)
    assert len(relume.open(folder).record.stored) == 3
    assert kind is Counted or sorted(asked) == [0, 2 << 20]


def test_rank_0_stages_the_named_weights_whole(folder):
    metadata = {"relume.weights": {"w.safetensors": {f"w{i}": f"base/w{i}" for i in range(4)}}}

    def work(rank, group):
        with relume.Run(folder, group=group) as run:
            run.save(1, adapted(1), metadata=metadata)

    Job(3).run(work)
    named = relume.load(folder / "step-1" / "w.safetensors")
    assert_exact(dict(sorted(named.items())), adapted(1)["base"])


def test_a_rank_that_cannot_stage_fails_the_call_on_every_rank(folder):
    class Broken(Counted):
        start_copy = mock.Mock(side_effect=OSError("the device is gone"))

    def work(rank, group):
        own = (Broken if rank else Counted)(np.full(9, rank))
        with relume.Run(folder, group=group) as run:
            with pytest.raises(Exception, match="the device is gone"):
                run.save(1, {"own": own})
            run.save(2, adapted(2))
        return run.steps()

    assert Job(2).run(work) == [[2], [2]]


def test_a_constant_is_read_once_and_its_successor_anew(folder):
    values = [np.full(1 << 14, 1.0), np.full(1 << 14, 2.0)]
    arrays = [Counted(values[step > 3], constant_source=values[step > 3]) for step in range(6)]
    with relume.Run(folder) as run:
        for step, array in enumerate(arrays):
            run.save(step, [array])
    assert [array.asked > 0 for array in arrays] == [True, False, False, False, True, False]
    assert [relume.load(run.path(step))[0][-1] for step in range(6)] == [1, 1, 1, 1, 2, 2]


def test_an_array_that_is_unchanged_is_not_copied_again(folder):
    copied = []

    class Watched(np.ndarray):
        def __setitem__(self, index, values):
            copied.append(self.nbytes)
            super().__setitem__(index, values)

    state = adapted(1)
    with relume.Run(folder) as run, mock.patch("relume._save.stage.np", wraps=np) as numpy:
        numpy.ndarray, numpy.uint8 = Watched, np.uint8
        run.save(1, state, trainable=["adapter"])
        assert sum(copied) > 1 << 20
        copied.clear()
        run.save(2, state, trainable=["adapter"])
    assert sum(copied) == state["adapter"].nbytes + state["step"].nbytes


def test_a_copy_that_fails_half_way_leaves_nothing_stale_in_the_block(folder):
    class Failing(Counted):
        def start_copy(self, box, out):
            out[1000:] = -1
            raise OSError("the device is gone")

    values = np.ones(1 << 16)
    with relume.Run(folder) as run:
        for step in (1, 2):
            run.save(step, [Counted(values)])
        with pytest.raises(OSError, match="gone"):
            run.save(3, [Failing(values)])
        run.save(3, [Counted(values)], overwrite=True)
    assert_exact(relume.load(run.path(3)), [values])


def test_a_file_is_written_from_the_block_but_for_the_window_of_its_header(folder):
    sizes = {np.int8: 5_000_001, np.float64: 1_000_003, np.float16: 3_000_001}
    state = [np.arange(size).astype(np.int8).astype(dtype) for dtype, size in sizes.items()]
    run = relume.Run(folder, reuse=False)
    with mock.patch.object(writer, "_pack", wraps=writer._pack) as pack, run:
        run.save(1, state)
    assert sum(len(call.args[2]) for call in pack.call_args_list) == 4 << 20
    assert_exact(relume.load(run.path(1)), state)


def faults_of(action):
    import resource

    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    action()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


@LINUX
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_shares_no_page_of_the_block_and_can_save_for_itself(folder):
    state = {"w": np.ones(1 << 20)}
    with relume.Run(folder, reuse=False) as run:
        for step in (1, 2):
            run.save(step, state)
        run.wait()
        block = run._staging._block.memory
        if (child := os.fork()) == 0:
            try:
                is_blank = not block.any()
                run.save(3, state)
                run.close()
                os._exit(0 if is_blank else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0 and block.any()
        assert faults_of(lambda: block[:: mmap.PAGESIZE].fill(1)) < 100
    assert_exact(relume.load(run.path(3)), state)


@pytest.mark.parametrize(("has_room", "passes"), [(True, 1), (False, 2)])
def test_a_resume_reads_the_storage_once_if_there_is_room(folder, has_room, passes):
    def make():
        return {
            "a": np.arange(1_200_003),
            "b": np.arange(77, dtype=np.int8),
            "c": np.ones((300, 99)).T,
        }

    with relume.Run(folder) as run:
        run.save(1, make())
    target = {name: np.zeros_like(values) for name, values in make().items()}
    with mock.patch("relume._save.stage.can_spare", return_value=has_room):
        read = bytes_read(folder, lambda: run.resume(target))
    assert_exact(target, make())
    assert read == pytest.approx(passes * sum(x.nbytes for x in target.values()), rel=0.01)


def test_a_save_after_a_resume_trusts_nothing_that_the_block_held(folder):
    state = adapted(1)
    with relume.Run(folder) as run:
        for step in range(1, 6):
            run.save(step, state, trainable=["adapter"])
            run.resume(state, trainable=["adapter"])
            assert_exact(state, adapted(1))


def test_damage_leaves_the_target_untouched_and_a_builds_view_outlives_the_block(folder):
    views = []
    with relume.Run(folder) as run:
        run.save(1, adapted(1))
        base = relume.Build(lambda state, saved: views.append(saved) or adapted(0, base=9)["base"])
        run.resume(adapted(0) | {"base": base})
        run.save(2, adapted(2, base=5))
        run.wait()
        assert_exact(views[0].read(), adapted(1)["base"])
        damage(run.path(2), adapted(2)["adapter"])
        with pytest.raises(relume.CorruptError):
            run.resume(target := adapted(7, base=7), step=2)
    assert_exact(target, adapted(7, base=7))


@LINUX
@pytest.mark.parametrize("is_empty", [True, False], ids=["fresh", "resumed"])
def test_the_first_save_finds_the_pages_of_the_block_ready(folder, is_empty):
    import torch

    def make():
        model = torch.nn.Linear(1024, 1024)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def train(state):
        state["model"](torch.ones(1024)).sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        return state

    if not is_empty:
        relume.save(folder / "step-1", train(make()))
    with relume.Run(folder) as run:
        _, state = run.resume(make())
        for thread in threading.enumerate():
            if thread.name == "relume-block":
                thread.join()
        block = run._staging._block
        assert faults_of(lambda: block.memory[: 12 << 20 : mmap.PAGESIZE].fill(1)) < 3
        run.save(2, train(state))
        assert run._staging._block is block


@pytest.mark.parametrize("has_room", [True, False])
def test_a_fresh_run_readies_the_block_for_frozen_weights_if_there_is_room(folder, has_room):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(512, 512).requires_grad_(False), torch.nn.PReLU())
    with relume.Run(folder) as run:
        with mock.patch("relume._save.forecast.can_spare", return_value=has_room):
            run.resume({"model": model})
        assert (len(run._staging._block.memory) > 1 << 20) == has_room
        run.save(1, {"model": model}, omit=["model/0"])
        assert len(run._staging._block.memory) < 1 << 13
