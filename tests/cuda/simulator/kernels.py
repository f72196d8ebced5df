"""Runs torch's CUDA kernels as its CPU kernels, on the same memory.

Allocation, views and plain copies stay torch's own, and so reach the runtime.
"""

import warnings
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from numbers import Number

import torch
from torch.utils._pytree import tree_leaves, tree_map

from simulator import runtime

_LAUNCH_NO_KERNEL = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream"),
    *("_local_scalar_dense", "_efficientzerotensor"),
}
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_library = torch.library.Library("aten", "IMPL")


@cache
def install():
    torch.backends.cudnn.enabled = False
    torch.cuda._sleep = lambda cycles: None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        _library.impl("copy_", _copy, "CUDA")
        # It is written for every device, and launches its kernel past the dispatcher.
        conjugate = torch.ops.aten.conj_physical_.default
        _library.impl(conjugate, partial(_compute, conjugate), "CUDA")
        for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            namespace, _, rest = qualified.partition("::")
            name, _, overload = rest.partition(".")
            if namespace == "aten" and name not in _LAUNCH_NO_KERNEL and name != "copy_":
                operator = getattr(getattr(torch.ops.aten, name), overload or "default")
                if not operator.is_view:
                    _library.impl(operator, partial(_compute, operator), "CUDA")


def _copy(target, source, non_blocking=False):
    copy = torch.ops.aten.copy_.default
    if target.device == source.device and not _is_plain_copy(target, source):
        return _compute(copy, target, source)
    return copy.redispatch(_CPU_KEY, target, source, non_blocking)


def _is_plain_copy(*tensors):
    forms = {(t.shape, t.dtype, t.is_conj(), t.is_neg()) for t in tensors}
    return len(forms) == 1 and all(tensor.is_contiguous() for tensor in tensors)


def _compute(operator, *args, **kwargs):
    given = tree_leaves((args, kwargs))
    tensors = [value for value in given if isinstance(value, torch.Tensor)]
    devices = {tensor.device for tensor in tensors if tensor.is_cuda or tensor.ndim}
    if len(devices) > 1:
        raise RuntimeError(f"{operator} expected all tensors on one device, and found {devices}")
    device = devices.pop() if devices else torch.device("cuda", torch.cuda.current_device())
    runtime.launch(device)
    originals = {}

    def to_host(value):
        if isinstance(value, torch.Tensor) and value.is_cuda:
            alias = _alias(value)
            originals[id(alias)] = value, alias
            return alias
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return None if isinstance(value, torch.Generator) else value

    def to_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in originals:
            made = torch.empty_like(value, device=device)
        elif (made := originals[id(value)][0]).shape == value.shape:
            return made
        _alias(made.resize_(value.shape) if made.shape != value.shape else made).copy_(value)
        return made

    generators = (value for value in given if isinstance(value, torch.Generator))
    generator = next(generators, torch.cuda.default_generators[device.index])
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    with _drawing_from(generator) if is_random else nullcontext():
        result = _taking(operator, args)(*tree_map(to_host, args), **tree_map(to_host, kwargs))
    return tree_map(to_device, result)


def _taking(operator, args):
    """A number that torch wrapped as a tensor reaches Python bare, and needs another overload."""
    is_unwrapped = any(
        isinstance(declared.type, torch.TensorType) and isinstance(value, Number)
        for declared, value in zip(operator._schema.arguments, args, strict=False)
    )
    return operator.overloadpacket if is_unwrapped else operator


def _alias(tensor):
    """Give a CPU tensor on a CUDA tensor's memory. An empty one can be resized, as `out=` is."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    memory = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device("cpu"), memory.nbytes()
    )
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


@contextmanager
def _drawing_from(generator):
    """Make the CPU's draws depend on a CUDA generator's seed and offset, and advance that."""
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)))
        yield
