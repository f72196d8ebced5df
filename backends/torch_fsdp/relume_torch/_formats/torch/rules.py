"""What torch puts in a pickle, read without torch."""

import re
from typing import Any

import ml_dtypes
import numpy as np

from relume import UnsupportedError
from relume.foreign import Call, SpanArray, Unpickler
from relume.plugin import Box, Fields
from relume_torch._formats.torch.versions import read_state_dict

_IN_NUMPY = (
    "int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool float16 float32 float64 complex64 "
    "complex128"
)
_IN_ML_DTYPES = (
    "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu complex32"
)
DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(name) for name in _IN_NUMPY.split()} | {
    name: np.dtype(getattr(ml_dtypes, name))
    for name in _IN_ML_DTYPES.split()
    if hasattr(ml_dtypes, name)
}
"""The dtypes that torch and NumPy both have, by their name in each."""

_RAW_BITS = re.compile(r"float4_e2m1fn_x2|bits(8|16|1x8|2x4|4x2)|u?int[1-7]")
"""The dtypes that NumPy lacks. They are read as unsigned integers, with their name as variant."""

_WRAPPER_SUBCLASS = "torch._utils:_rebuild_wrapper_subclass"

_STORAGES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "Float": "float32",
    "Double": "float64",
    "BFloat16": "bfloat16",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QUInt4x2": "uint8",
    "QUInt2x4": "uint8",
    "QInt32": "int32",
    "Untyped": "uint8",
}


def dtype_named(name: str, where: object) -> np.dtype[Any]:
    """Give the dtype of `torch.float32` or of `torch.FloatStorage`."""
    short = name.rpartition(".")[2]
    short = _STORAGES.get(short.removesuffix("Storage"), short)
    if _RAW_BITS.fullmatch(short):
        return np.dtype(np.uint16 if short == "bits16" else np.uint8)
    if short not in DTYPES:
        raise UnsupportedError(f"{where} holds a tensor of {name[:80]!a}, which NumPy cannot hold")
    return DTYPES[short]


def variant_named(name: str) -> str:
    short = name.rpartition(".")[2]
    return short if _RAW_BITS.fullmatch(short) else ""


def _tensor(call: Call, unpickler: Unpickler) -> object:
    # The rest is `requires_grad`, the hooks, in version 3 the dtype, and perhaps some flags.
    storage, offset, shape, strides, *rest = unpickler.read(call.args)
    own_dtype = rest.pop(2) if call.name.endswith("_v3") else ""
    try:
        dtype = dtype_named(own_dtype, unpickler.where) if own_dtype else storage.dtype
    except UnsupportedError:
        return NotImplemented  # It is refused when it is read, and the rest of the file is not.
    # `int.__mul__` refuses a list or a text, which `*` would repeat, taking any amount of memory.
    start, *steps = (int.__mul__(count, dtype.itemsize) for count in (offset, *strides))
    array = SpanArray(storage.span, shape, dtype, start, tuple(steps))
    flags = rest[2] if len(rest) > 2 and rest[2] else {}
    if flags.get("conj") or flags.get("neg"):
        values = array.get(Box.whole(array.shape))
        values = np.conj(values) if flags.get("conj") else values
        return np.asarray(-values if flags.get("neg") else values)
    array.framework, array.variant = "torch", variant_named(own_dtype)
    if order := _memory_order(shape, strides):
        array.notes = {"order": order}
    if 0 not in shape:
        array.storage = storage.span, start, array.shape, tuple(steps), dtype
    return array


def _memory_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> list[int] | None:
    """List the axes from the largest stride to the smallest, unless that is row-major."""
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    long_axes = [axis for axis in order if shape[axis] > 1]
    return None if 0 in strides or long_axes == sorted(long_axes) else order


def _subclass(call: Call, unpickler: Unpickler) -> object:
    function, _, args, state = call.args
    if function.name == _WRAPPER_SUBCLASS:
        return _composite(args, state, unpickler)
    is_tensor = function.name in RULES
    return unpickler.read(Call(function.name, args, None if is_tensor else state))


def _composite(args: Any, state: Any, unpickler: Unpickler) -> object:
    """Give a tensor that is made of others as relume saves one: a header, and its attributes."""
    kind, dtype, size, stride, *_ = args
    fields = unpickler.read(Call(kind.name, (), state))
    if not isinstance(fields, dict):
        return fields  # A distributed tensor, as the array that it stands for.
    header = {
        "class": kind.name,
        "size": unpickler.read(size),
        "stride": unpickler.read(stride),
        "dtype": unpickler.read(dtype).removeprefix("torch."),
    }
    fields["tensor_subclass"] = header
    return fields


def _sparse(call: Call, unpickler: Unpickler) -> object:
    """Give the parts under the names that relume saves them by."""
    layout, parts = unpickler.read(call.args)
    if layout != "torch.sparse_coo":
        starts, indices, values, size = parts
        return Fields(
            sparse_layout=layout, size=size, starts=starts, indices=indices, values=values
        )
    indices, values, size, *rest = parts
    return Fields(
        sparse_layout=layout, size=size, indices=indices, values=values, coalesced=any(rest)
    )


def _first_argument(call: Call, unpickler: Unpickler) -> object:
    return unpickler.read(call.args[0])


def _device(call: Call, unpickler: Unpickler) -> object:
    return ":".join(map(str, unpickler.read(call.args)))


RULES = {
    "collections:OrderedDict": read_state_dict,
    **{f"torch._utils:_rebuild_tensor{version}": _tensor for version in ("", "_v2", "_v3")},
    "torch._utils:_rebuild_parameter": _first_argument,
    "torch._utils:_rebuild_parameter_with_state": _first_argument,
    "torch._utils:_rebuild_device_tensor_from_cpu_tensor": _first_argument,
    "torch._utils:_rebuild_device_tensor_from_numpy": _first_argument,
    "torch.nn.parameter:Parameter": _first_argument,
    "torch._tensor:_rebuild_from_type_v2": _subclass,
    "torch.tensor:_rebuild_from_type": _subclass,
    "torch._tensor:_rebuild_from_type": _subclass,
    "torch.serialization:_get_layout": _first_argument,
    "torch._utils:_rebuild_sparse_tensor": _sparse,
    "torch:Size": _first_argument,
    "torch:device": _device,
}
