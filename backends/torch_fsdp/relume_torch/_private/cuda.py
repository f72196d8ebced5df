"""The private way to learn which CUDA devices a process has started."""

import torch


def started_devices() -> list[int]:
    """Using any other would make a context there, which takes hundreds of megabytes."""
    return [*filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))]
