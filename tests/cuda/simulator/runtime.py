"""What a test can ask of the runtime in runtime.c."""

import ctypes
from contextlib import contextmanager
from types import SimpleNamespace

import torch

_COUNTS = (
    *("copies_to_host", "bytes_to_host", "copies_to_device", "bytes_to_device", "pageable_copies"),
    *("waits", "registrations", "registered_bytes", "pinned_bytes"),
)
_library = ctypes.CDLL(None)
_counts = (ctypes.c_long * len(_COUNTS)).in_dll(_library, "simulated_counts")
_refuses = ctypes.c_bool.in_dll(_library, "simulated_refuses_registration")


@contextmanager
def counting():
    """Give an object that afterwards says by how much each count rose in the block."""
    counts, before = SimpleNamespace(), list(_counts)
    yield counts
    for name, now, then in zip(_COUNTS, _counts, before, strict=True):
        setattr(counts, name, now - then)


@contextmanager
def refusing_registration():
    _refuses.value = True
    try:
        yield
    finally:
        _refuses.value = False


def devices_with_a_context():
    return [*filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))]


def launch(device):
    """Finish what is queued before a kernel. Like a real launch, it raises an earlier error."""
    if error := _library.cudaGetLastError():
        raise torch.AcceleratorError(f"CUDA error {error}, left by an earlier call")
    stream = torch.cuda.current_stream(device)
    _library.simulated_launch(stream.device_index, ctypes.c_void_p(stream.cuda_stream))
