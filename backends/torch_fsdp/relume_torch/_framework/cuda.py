"""Copies to and from CUDA devices that do not block, and the waits that complete them."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from relume.plugin import Box
from relume_torch._private.cuda import started_devices

_MAX_PACKED_BYTES = 32 << 20
_FOR_EVERY_DEVICE = 1
"""The flag `cudaHostRegisterPortable`."""


@cache
def wait_for(device: torch.device) -> Callable[[], None]:
    """Give the one function that waits for all the streams of a device."""
    return partial(torch.cuda.synchronize, device)


def wait_for_all() -> None:
    for index in started_devices():
        torch.cuda.synchronize(index)


def catch_up(stream: torch.cuda.Stream) -> None:
    """Wait for a stream, unless an earlier wait has left nothing in it."""
    if not stream.query():
        stream.synchronize()


def packed(tensor: torch.Tensor) -> torch.Tensor:
    """Give a tensor whose memory holds its values in C order, on the same device."""
    return tensor.resolve_conj().resolve_neg().contiguous()


def start_copy(source: torch.Tensor, out: NDArray[Any]) -> Callable[[], None]:
    host = torch.frombuffer(out.reshape(-1).view(np.uint8), dtype=source.dtype).view(out.shape)
    if source.is_contiguous() and not (source.is_conj() or source.is_neg()):
        host.copy_(source, non_blocking=True)
    else:
        # In parts, since the device may have no room for a packed copy of it all.
        for part in Box.whole(out.shape).split(_MAX_PACKED_BYTES // out.itemsize):
            host[part.slices()].copy_(packed(source[part.slices()]), non_blocking=True)
    return wait_for(source.device)


def on_host(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copy small CUDA tensors to the host, with one wait for each device."""
    copies = [packed(tensor.detach()).to("cpu", non_blocking=True) for tensor in tensors]
    for device in {tensor.device for tensor in tensors}:
        wait_for(device)()
    return copies


def pin_block(memory: NDArray[np.uint8]) -> Callable[[], None]:
    """Lock host memory, so that devices write straight to it. Give the function that unlocks it."""
    runtime: Any = torch.cuda.cudart()  # type: ignore[no-untyped-call]
    address, device, process = memory.ctypes.data, started_devices()[-1], os.getpid()
    with torch.cuda.device(device):
        error = int(runtime.cudaHostRegister(address, memory.nbytes, _FOR_EVERY_DEVICE))
    if error:
        logging.getLogger("relume").warning(
            "CUDA could not pin %.1f MB (error %d), so saves stall for longer",
            memory.nbytes / 1e6,
            error,
        )
        # CUDA keeps the error for the next kernel to raise, which must not be the user's.
        with suppress(RuntimeError):
            torch.ones(1, device=torch.device("cuda", device))

    def unpin() -> None:
        # A fork has neither the registration nor a working CUDA.
        if not error and os.getpid() == process:
            with torch.cuda.device(device):
                runtime.cudaHostUnregister(address)

    return unpin
