"""The tensors that plain `pickle.dump` writes, read without torch."""

from io import BytesIO
from typing import Any

import ml_dtypes
import numpy as np

from relume.foreign import Call, Span, SpanArray, Unpickler

_STORAGES: dict[str, np.dtype[Any]] = {
    "torch.BoolStorage": np.dtype("?"),
    "torch.ByteStorage": np.dtype("u1"),
    "torch.CharStorage": np.dtype("i1"),
    "torch.ShortStorage": np.dtype("<i2"),
    "torch.IntStorage": np.dtype("<i4"),
    "torch.LongStorage": np.dtype("<i8"),
    "torch.HalfStorage": np.dtype("<f2"),
    "torch.FloatStorage": np.dtype("<f4"),
    "torch.DoubleStorage": np.dtype("<f8"),
    "torch.BFloat16Storage": np.dtype(ml_dtypes.bfloat16),
    "torch.ComplexFloatStorage": np.dtype("<c8"),
    "torch.ComplexDoubleStorage": np.dtype("<c16"),
    "torch.QInt8Storage": np.dtype("i1"),
    "torch.QInt32Storage": np.dtype("<i4"),
    **{f"torch.QUInt{bits}Storage": np.dtype("u1") for bits in ("8", "4x2", "2x4")},
    "torch.storage.UntypedStorage": np.dtype("u1"),
}
_DTYPES = {
    **{f"torch.uint{bits}": np.dtype(f"uint{bits}") for bits in (16, 32, 64)},
    **{
        f"torch.float8_{kind}": np.dtype(f"float8_{kind}")
        for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
    },
}
"""Those that have no kind of storage, and that the tensor names itself."""
_COUNT_BYTES = 8


def _storage(call: Call, unpickler: Unpickler) -> object:
    """Each storage is a whole file of `torch.save`: five pickles, a count, and the data."""
    (rest,) = call.args
    if not isinstance(rest, Span):
        rest = Span.of(BytesIO(unpickler.read(rest)), unpickler.where)
    pickles = []
    for _ in range(5):
        part = Unpickler(rest, persistent=lambda saved_id: saved_id)
        pickles.append(part.load())
        rest = rest.part(part.size, rest.size - part.size)
    _magic, _protocol, system, storage, _keys = pickles
    _tag, kind, _key, _device, count, _view = storage
    if kind not in _STORAGES or not system["little_endian"]:
        return NotImplemented
    return SpanArray(rest.part(_COUNT_BYTES, rest.size - _COUNT_BYTES), (count,), _STORAGES[kind])


def _tensor(call: Call, unpickler: Unpickler) -> object:
    storage, offset, shape, strides, _requires_grad, _hooks, *flags = unpickler.read(call.args)
    if not isinstance(storage, SpanArray):
        return NotImplemented
    dtype = _DTYPES.get(flags.pop(0)) if call.name.endswith("_v3") else storage.dtype
    if dtype is None or any(flags):
        return NotImplemented
    # Unlike `*`, this refuses a list or a text from a damaged file, and does not repeat it.
    start, *steps = (int.__mul__(n, dtype.itemsize) for n in (offset, *strides))
    array = SpanArray(storage.span, shape, dtype, start, tuple(steps))
    array.framework, array.storage = "torch", object()
    return array


def _subclass(call: Call, unpickler: Unpickler) -> object:
    """Give a tensor of a user's class as a plain one, and one made of others as its attributes."""
    function, kind, args, state = call.args
    is_tensor = function.name in RULES
    return unpickler.read(Call(function.name, args) if is_tensor else Call(kind.name, (), state))


def _first_argument(call: Call, unpickler: Unpickler) -> object:
    return unpickler.read(call.args[0])


RULES = {
    "torch.storage:_load_from_bytes": _storage,
    "torch._utils:_rebuild_tensor_v2": _tensor,
    "torch._utils:_rebuild_tensor_v3": _tensor,
    "torch._utils:_rebuild_parameter": _first_argument,
    "torch._utils:_rebuild_parameter_with_state": _first_argument,
    "torch._tensor:_rebuild_from_type_v2": _subclass,
    "torch:Size": _first_argument,
}
