"""The simulated runtime must catch the mistakes that the other tests rely on it to catch."""

import pytest
import torch
from simulator.runtime import counting


def test_a_copy_shows_on_the_host_only_after_a_wait():
    device, host = torch.ones(4, device="cuda"), torch.zeros(4).pin_memory()
    with counting() as counts:
        host.copy_(device, non_blocking=True)
        device += 1
        assert not host.any()
        torch.cuda.synchronize()
    assert host.eq(1).all()
    assert (counts.copies_to_host, counts.bytes_to_host, counts.waits) == (1, 16, 1)


def test_a_copy_to_the_device_reads_pinned_memory_late():
    host = torch.ones(4).pin_memory()
    device = host.to("cuda", non_blocking=True)
    host += 1
    assert device.cpu().eq(2).all()


def test_streams_are_ordered_only_by_waits():
    source, target = torch.ones(4, device="cuda"), torch.zeros(4, device="cuda")
    with torch.cuda.stream(side := torch.cuda.Stream()):
        target.copy_(source)
    assert not target.cpu().any()
    torch.cuda.current_stream().wait_stream(side)
    assert target.cpu().all()


def test_a_wait_that_follows_a_copy_does_not_put_it_behind_other_streams():
    source, target = torch.ones(4, device="cuda"), torch.zeros(4, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        target.copy_(source)
    host = target.to("cpu", non_blocking=True)
    torch.cuda.synchronize()
    assert not host.any()


def test_a_kernel_refuses_tensors_on_two_devices():
    with pytest.raises(RuntimeError, match="one device"):
        torch.ones(2, device="cuda") + torch.ones(2)
