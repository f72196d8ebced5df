"""For tests that need CUDA, on a real device or on the simulated runtime in tests/cuda."""

import os

import pytest
import torch

NEEDS_CUDA = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

# A rank is a new process, which inherits the runtime and not the kernels.
if "RELUME_TEST_SIMULATOR" in os.environ:
    from simulator import kernels

    kernels.install()


def write_late(tensor, value):
    """Fill a tensor on another stream, which is still busy when this returns."""
    source = torch.full_like(tensor, value, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(1 << 28)
        tensor.copy_(source, non_blocking=True)
    source.record_stream(stream)
