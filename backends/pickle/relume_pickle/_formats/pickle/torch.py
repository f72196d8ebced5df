"""The tensors that plain `pickle.dump` writes, read without torch."""

from io import BytesIO

import ml_dtypes
import numpy as np

from relume import UnsupportedError
from relume.foreign import Call, Span, SpanArray, Unpickler

_STORAGES = {
    f"torch.{name}Storage": np.dtype(dtype)
    for name, dtype in zip(
        ("Bool", "Byte", "Char", "Short", "Int", "Long", "Half", "Float", "Double", "BFloat16"),
        ("?", "u1", "i1", "<i2", "<i4", "<i8", "<f2", "<f4", "<f8", ml_dtypes.bfloat16),
        strict=True,
    )
}


def _storage(call: Call, unpickler: Unpickler) -> object:
    """Each storage is a whole file of `torch.save`: five pickles, a count, and the data."""
    (rest,), values = call.args, []
    if not isinstance(rest, Span):
        rest = Span.of(BytesIO(unpickler.read(rest)), unpickler.where)
    for _ in range(5):
        part = Unpickler(rest, persistent=lambda saved_id: saved_id)
        values.append(part.load())
        rest = rest.part(part.size, rest.size - part.size)
    _, kind, _, _, count, _ = values[3]
    if kind not in _STORAGES or not values[2]["little_endian"]:
        raise _needs_torch(unpickler)
    return SpanArray(rest.part(8, rest.size - 8), (count,), _STORAGES[kind])


def _tensor(call: Call, unpickler: Unpickler) -> object:
    storage, offset, shape, strides, _, _, *flags = unpickler.read(call.args)
    if any(flags):
        raise _needs_torch(unpickler)
    start, *steps = (int.__mul__(n, storage.dtype.itemsize) for n in (offset, *strides))
    array = SpanArray(storage.span, shape, storage.dtype, start, tuple(steps))
    array.framework, array.storage = "torch", object()
    return array


def _needs_torch(unpickler: Unpickler) -> UnsupportedError:
    return UnsupportedError(
        f"{unpickler.where} holds a kind of tensor that only torch can unpickle; pass trust=True"
    )


RULES = {
    "torch.storage:_load_from_bytes": _storage,
    "torch._utils:_rebuild_tensor_v2": _tensor,
    "torch._utils:_rebuild_parameter": lambda call, unpickler: unpickler.read(call.args[0]),
}
