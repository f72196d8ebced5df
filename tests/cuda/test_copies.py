"""How many bytes cross between the device and the host, and how often the host waits."""

import os
import threading

import numpy as np
import pytest
import torch
from simulator.runtime import counting, refusing_registration
from torch import nn

import relume
from gpu_support import NEEDS_CUDA
from relume.plugin import Array
from relume_safetensors._formats.relume.reader import RelumeReader
from torch_support import bits, launch
from version1_states import FOLDER, WEIGHT, adapter

pytestmark = NEEDS_CUDA

WAITS = 2
"""For each device: one for the work that training has queued, and one for all the copies."""


def tensors(device="cuda"):
    sizes = [10 << 20, 1 << 18, *range(1, 30)]
    return {f"w{index}": torch.rand(size, device=device) for index, size in enumerate(sizes)}


def nbytes(state):
    return sum(tensor.nbytes for tensor in state.values())


def layers(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))).cuda()


@pytest.mark.parametrize("devices", [1, 2])
def test_a_background_save_copies_each_byte_once_into_a_block_that_is_pinned_once(path, devices):
    state = {index: tensors(f"cuda:{index}") for index in range(devices)}
    with counting() as in_all, relume.Run(path) as run:
        for step in (1, 2):
            with counting() as counts:
                run.save(step, state)
                run.wait()
            assert counts.bytes_to_host == sum(map(nbytes, state.values()))
            assert counts.copies_to_host == sum(map(len, state.values()))
            assert counts.waits == WAITS * devices
            assert counts.pageable_copies == counts.pinned_bytes == 0
    assert (in_all.registrations, in_all.registered_bytes) == (1, 0)
    assert bits(relume.restore(path / "step-2", {i: tensors() for i in state})) == bits(state)


def test_a_fork_between_saves_changes_nothing(path):
    state = tensors()
    with relume.Run(path, reuse=False) as run:
        run.save(1, state)
        run.wait()
        reader, writer = os.pipe()
        if (worker := os.fork()) == 0:
            os.close(writer)
            os._exit(len(os.read(reader, 1)))
        with counting() as counts:
            run.save(2, state)
            run.wait()
        os.close(writer)
        os.close(reader)
        os.waitpid(worker, 0)
    assert (counts.waits, counts.registrations, counts.pageable_copies) == (WAITS, 0, 0)
    assert bits(relume.restore(path / "step-2", tensors())) == bits(state)


def test_a_block_that_cannot_be_pinned_still_saves_and_leaves_no_error(path, caplog):
    state = tensors()
    with refusing_registration(), relume.Run(path) as run:
        run.save(1, state)
        torch.ones(1, device="cuda")
    assert "could not pin" in caplog.text
    assert bits(relume.restore(path / "step-1", tensors())) == bits(state)


def test_a_blocking_save_copies_each_byte_once_and_waits_once_for_each_batch(path):
    state = tensors() | {"large": torch.rand(15 << 20, device="cuda"), "host": torch.rand(1 << 20)}
    with counting() as counts:
        relume.save(path, state)
    assert counts.bytes_to_host == nbytes(state) - state["host"].nbytes
    assert counts.pageable_copies == counts.pinned_bytes == counts.registered_bytes == 0
    # One for training's work, and one for each 96 MiB.
    assert counts.waits == 3
    assert bits(relume.restore(path, {n: torch.empty_like(x) for n, x in state.items()})) == bits(
        state
    )


def test_a_blocking_save_that_fails_waits_for_its_copies_and_leaves_nothing_pinned(path):
    class Broken(Array):
        def start_copy(self, box, out):
            raise OSError("the device is gone")

    state = tensors() | {"broken": Broken((1,), np.dtype(np.uint8))}
    with counting() as counts, pytest.raises(OSError, match="the device is gone"):
        relume.save(path, state)
    assert (counts.waits, counts.registered_bytes) == (WAITS, 0)


def test_what_is_omitted_stays_on_the_device(path):
    model = layers().requires_grad_(False)
    with relume.Run(path) as run, counting() as saving:
        run.save(1, {"model": model}, omit=["model"])
        run.wait()
    with counting() as checking:
        relume.restore(path / "step-1", {"model": model})
    for counts in (saving, checking):
        assert counts.bytes_to_host == 8 * len([*model.parameters()])
        assert counts.waits == WAITS


def test_a_fingerprint_of_the_first_release_is_checked_on_the_device():
    base = torch.tensor(WEIGHT, device="cuda")
    with counting() as counts:
        assert relume.check(FOLDER / "omitted", adapter(False) | {"base": base}).ok
    assert counts.bytes_to_host == 8
    assert not relume.check(FOLDER / "omitted", adapter(False) | {"base": base + 1}).ok


def test_buffers_that_are_not_saved_share_one_wait(path):
    model = layers()
    for layer in model:
        layer.register_buffer("table", torch.rand(8, device="cuda"), persistent=False)
    with relume.Run(path) as run, counting() as counts:
        run.save(1, {"model": model})
        run.wait()
    assert counts.waits == WAITS + 1
    model[3].table += 1
    with pytest.warns(relume.InexactWarning, match=r"\['3.table'\] had other values"):
        relume.restore(path / "step-1", {"model": model})


def test_a_restore_copies_each_byte_once_and_waits_once_for_each_batch(path):
    relume.save(path, saved := tensors())
    target = tensors()
    with counting() as counts:
        relume.restore(path, target)
    assert (counts.bytes_to_device, counts.pageable_copies) == (nbytes(saved), 0)
    # One for training's work, one for each part of the large tensor, and one for all the rest.
    assert counts.waits == 4
    assert bits(target) == bits(saved)


def test_a_restore_reads_on_while_a_batch_goes_to_the_device(path, monkeypatch):
    relume.save(path, {"x": torch.ones(10 << 20)})
    target, is_copied, overlaps = torch.zeros(10 << 20, device="cuda"), threading.Event(), []
    read, copy = RelumeReader.read, torch.Tensor.copy_

    def read_once_the_first_has_gone(self, requests):
        if requests and requests[0][1].offset != (0,):
            overlaps.append(is_copied.wait(60))
        read(self, requests)

    def copy_and_tell(*arguments, **options):
        result = copy(*arguments, **options)
        is_copied.set()
        return result

    monkeypatch.setattr(RelumeReader, "read", read_once_the_first_has_gone)
    monkeypatch.setattr(torch.Tensor, "copy_", copy_and_tell)
    relume.restore(path, {"x": target})
    assert overlaps == [True] and target.cpu().all()


def save_replicas(path):
    torch.cuda.set_device(torch.distributed.get_rank())
    model = nn.parallel.DistributedDataParallel(layers())
    crossed = []
    for step, background in enumerate([False, True]):
        with relume.Run(path, background=background, reuse=False) as run, counting() as counts:
            run.save(step, {"model": model})
            run.wait()
        crossed.append(counts.bytes_to_host)
    return crossed


def test_replicas_copy_one_state_between_them(path):
    size = nbytes(saved := layers().state_dict())
    for crossed in zip(*launch(2, save_replicas, path), strict=True):
        assert size <= sum(crossed) < 1.01 * size and max(crossed) < 0.6 * size
    assert bits(relume.restore(path / "step-1", {"model": layers(seed=1)})["model"]) == bits(saved)
