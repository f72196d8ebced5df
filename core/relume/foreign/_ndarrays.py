"""NumPy's objects in a pickle. NumPy trusts the state it is given, so it is never given any."""

from __future__ import annotations

import re
from collections.abc import Callable
from io import BytesIO
from math import prod
from typing import Any, Protocol

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from relume import UnsupportedError
from relume.foreign._opcodes import OLD_TEXT, Call
from relume.foreign._span import Span, SpanArray, check_axes


class Parts(Protocol):
    """What these rules need of the `Unpickler`."""

    @property
    def where(self) -> object: ...

    def read(self, node: Any) -> Any: ...


_MAX_EMPTY_ITEMS = 1 << 20
_NUMBERS = {
    f"ml_dtypes.{name}": np.dtype(kind)
    for name, kind in vars(ml_dtypes).items()
    if isinstance(kind, type) and issubclass(kind, np.generic)
}


def _dtype(call: Call, unpickler: Parts) -> np.dtype[Any]:
    if call.name.endswith("stringdtype_kwargs"):
        return np.dtype("O")  # The text of a `StringDType` is pickled as objects are.
    code = unpickler.read(call.args[0])
    code = "V" if code == "numpy.record" else code
    if "." in code:
        # Older releases of JAX and TensorFlow each had a bfloat16 of their own.
        return _NUMBERS["ml_dtypes." + code.rpartition(".")[2]]
    # Reading the whole state first refuses a cycle in it.
    _, order, _, names, fields, size, *rest = unpickler.read(call.state)
    if not re.fullmatch(r"[A-Za-z]\d*", code) or order not in ("<", ">", "|", "="):
        raise ValueError("a dtype is malformed")
    if subarray := call.state[2]:
        return np.dtype((_dtype(subarray[0], unpickler), unpickler.read(subarray[1])))
    if names is not None:
        pairs = call.state[4].pairs
        parts = dict(zip(map(unpickler.read, pairs[::2]), pairs[1::2], strict=True))
        formats = [_dtype(parts[name][0], unpickler) for name in names]
        offsets = [fields[name][1] for name in names]
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    if code[0] in "Mm":
        unit, step = rest[2][1][:2]
        unit = unit.decode() if type(unit) is bytes else unit
        if not unit.isalpha() or step < 1:
            raise ValueError("a unit of time is malformed")
        code += "" if unit == "generic" else f"[{step:d}{unit}]"
    return np.dtype("O" if code[0] == "O" else order + code)


def _data(node: Any, unpickler: Parts) -> Span:
    if type(node) is Call and node.name in (OLD_TEXT, "builtins:bytearray") and node.args:
        node = node.args[0]
    return node if type(node) is Span else Span.of(BytesIO(unpickler.read(node)), unpickler.where)


def _array(shape: Any, dtype: Any, data: Any, axes: Any, unpickler: Parts) -> object:
    """Give an array whose axes lie in the data in this order, from the slowest to the fastest."""
    check_axes(shape, unpickler.where)
    is_possible = all(type(n) is int and 0 <= n < 2**58 for n in shape)
    if not is_possible or sorted(axes) != [*range(len(shape))]:
        raise ValueError("an array has an impossible shape")
    if dtype.hasobject:
        return _nested(unpickler.read(data), shape)
    span = _data(data, unpickler)
    if span.size != prod(shape) * dtype.itemsize:
        raise ValueError(f"{span.size:,} bytes are not those of an array {dtype}{list(shape)}")
    strides = tuple(
        dtype.itemsize * prod(shape[faster] for faster in axes[axes.index(axis) + 1 :])
        for axis in range(len(shape))
    )
    if dtype.kind not in "biufc" and dtype not in _NUMBERS.values():
        if not dtype.itemsize and prod(shape) > _MAX_EMPTY_ITEMS:
            raise UnsupportedError(
                f"{unpickler.where} holds an array whose items have no size, and are over the "
                f"limit of {_MAX_EMPTY_ITEMS:,}"
            )
        return _checked(np.ndarray(shape, dtype, unpickler.read(span), strides=strides).copy())
    array = SpanArray(span, shape, dtype, strides=strides)
    array.storage = object()
    return array


def _checked(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind == "U":
        # It raises for a number that is no character, which NumPy would fail on much later.
        array.astype(array.dtype.newbyteorder("<")).tobytes().decode("utf-32-le", "surrogatepass")
    return array


def _nested(items: list[Any], shape: tuple[int, ...]) -> Any:
    """An array of objects becomes lists. One with no axes becomes its only object."""
    if type(items) is not list or len(items) != prod(shape):
        raise ValueError("an array of objects has the wrong length")
    for size in shape[::-1] if items else ():
        items = [items[start : start + size] for start in range(0, len(items), size)]
    return items[0] if items else []


def _axes(count: int, is_fortran: bool) -> list[int]:
    axes = list(range(count))
    return axes[::-1] if is_fortran else axes


def _base_state(state: Any) -> Any:
    """Find NumPy's part in the state of a subclass, which adds to that tuple or wraps it."""
    match state:
        case (int(), tuple(), Call(), _, _, *_):
            return state[1:5]
        case ((int(), tuple(), Call(), _, _) as wrapped, *_):
            return wrapped[1:]
        case (tuple(), Call(), _, _):
            return state
    return None


def _reconstruct(call: Call, unpickler: Parts) -> object:
    state = call.state[-4:] if call.args[0].name == "numpy:ndarray" else _base_state(call.state)
    if state is None:
        return NotImplemented
    shape, dtype, is_fortran, data = state
    shape = unpickler.read(shape)
    axes = _axes(len(shape), bool(is_fortran))
    return _array(shape, _dtype(dtype, unpickler), data, axes, unpickler)


def _frombuffer(call: Call, unpickler: Parts) -> object:
    data, dtype = call.args[:2]
    shape, order, *rest = unpickler.read(call.args[2:])
    axes = _axes(len(shape), order == "F")
    if order == "K":
        # The shape is that of the data, which is then transposed.
        axes = sorted(axes, key=rest[0].__getitem__)
        shape = tuple(shape[axis] for axis in rest[0])
    return _array(shape, _dtype(dtype, unpickler), data, axes, unpickler)


def _ndarray(call: Call, unpickler: Parts) -> object:
    shape, name = unpickler.read(call.args[:2])
    dtype = _NUMBERS[name] if "." in name else np.dtype(re.fullmatch(r"[<>|][biufc]\d+", name)[0])  # type: ignore[index]
    return _array(shape, dtype, call.args[2], _axes(len(shape), False), unpickler)


def _scalar(call: Call, unpickler: Parts) -> object:
    dtype = _dtype(call.args[0], unpickler)
    if dtype.hasobject:
        return unpickler.read(call.args[1])
    data = unpickler.read(_data(call.args[1], unpickler))
    array = _checked(np.ndarray((), dtype, data).copy())
    return array if dtype.kind == "V" and dtype not in _NUMBERS.values() else array[()]


def _generator(call: Call, unpickler: Parts) -> object:
    """A random generator becomes its state, which is how relume saves one."""
    state = unpickler.read(call.args[0] if call.state is None else call.state)
    if type(state) is not tuple:
        return state
    return state[0] | ({"seeds": state[1]} if state[1] else {})


def _old_generator(call: Call, unpickler: Parts) -> object:
    """Before NumPy 1.17, the state of a `RandomState` was a tuple."""
    name, key, position, has_gauss, gauss = unpickler.read(call.state)
    state = {"key": key, "pos": position}
    return {"bit_generator": name, "state": state, "has_gauss": has_gauss, "gauss": gauss}


def _seeds(call: Call, unpickler: Parts) -> object:
    entropy, spawned, _, pool_size, key = unpickler.read(call.state)
    return {
        "entropy": entropy,
        "spawn_key": key,
        "pool_size": pool_size,
        "n_children_spawned": spawned,
    }


RULES: dict[str, Callable[[Call, Parts], object]] = {
    "numpy:dtype": lambda call, unpickler: str(_dtype(call, unpickler)),
    "numpy:_reconstruct": _reconstruct,
    "numpy:_frombuffer": _frombuffer,
    "numpy:ndarray": _ndarray,
    "numpy:scalar": _scalar,
    "numpy.random:__RandomState_ctor": _old_generator,
    "numpy.random.bit_generator:__pyx_unpickle_SeedSequence": _seeds,
    **{
        f"numpy.random._pickle:__{kind}_ctor": _generator
        for kind in ("generator", "bit_generator", "randomstate")
    },
}
