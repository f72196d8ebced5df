"""The private way to learn which CUDA devices a process has started."""

import torch


def started_devices() -> list[int]:
    """Using any other would make a context there, which takes hundreds of megabytes."""
    has_context = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
    return [*filter(has_context, range(torch.cuda.device_count()))]
