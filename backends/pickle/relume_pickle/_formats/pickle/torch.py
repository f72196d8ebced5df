"""The tensors that plain `pickle.dump` writes, read without torch."""

from io import BytesIO
from typing import Any

import ml_dtypes
import numpy as np

from relume import UnsupportedError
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
}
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
        raise _needs_torch(unpickler)
    return SpanArray(rest.part(_COUNT_BYTES, rest.size - _COUNT_BYTES), (count,), _STORAGES[kind])


def _tensor(call: Call, unpickler: Unpickler) -> object:
    storage, offset, shape, strides, _requires_grad, _hooks, *flags = unpickler.read(call.args)
    if any(flags):
        raise _needs_torch(unpickler)
    # Unlike `*`, this refuses a list or a text from a damaged file, and does not repeat it.
    start, *steps = (int.__mul__(n, storage.dtype.itemsize) for n in (offset, *strides))
    array = SpanArray(storage.span, shape, storage.dtype, start, tuple(steps))
    array.framework, array.storage = "torch", object()
    return array


def _subclass(call: Call, unpickler: Unpickler) -> object:
    """Give a tensor of a user's class as a plain one, and one made of others as its attributes."""
    function, kind, args, state = call.args
    is_tensor = function.name in RULES
    return unpickler.read(Call(function.name, args) if is_tensor else Call(kind.name, (), state))


def _first_argument(call: Call, unpickler: Unpickler) -> object:
    return unpickler.read(call.args[0])


def _needs_torch(unpickler: Unpickler) -> UnsupportedError:
    return UnsupportedError(
        f"{unpickler.where} holds a kind of tensor that only torch can unpickle; pass trust=True"
    )


RULES = {
    "torch.storage:_load_from_bytes": _storage,
    "torch._utils:_rebuild_tensor_v2": _tensor,
    "torch._utils:_rebuild_parameter": _first_argument,
    "torch._utils:_rebuild_parameter_with_state": _first_argument,
    "torch._tensor:_rebuild_from_type_v2": _subclass,
    "torch:Size": _first_argument,
}
