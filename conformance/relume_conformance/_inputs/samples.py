"""Inputs that every run uses, so that a small number of examples still meets each hard case."""

import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from copy import copy
from math import prod
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray


def _named(names: str) -> tuple[np.dtype[Any], ...]:
    return tuple(np.dtype(getattr(ml_dtypes, name, name)) for name in names.split())


COMMON_DTYPES = _named("float32 float16 float64 bool int8 int16 int32 int64 uint8")
DTYPES = COMMON_DTYPES + _named(
    "uint16 uint32 uint64 complex64 complex128 bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz "
    "float8_e5m2fnuz float8_e4m3b11fnuz float8_e8m0fnu float8_e4m3 float8_e3m4 float4_e2m1fn "
    "int4 uint4 int2 uint2"
)
_BITS_IN_USE = {"bool": 1, "float4_e2m1fn": 4, "int4": 4, "uint4": 4, "int2": 2, "uint2": 2}

_AWKWARD_TEXT = ("a", "b", "A", "a.b", "a/b", "", " ", ".", "..", "/", "0", "-1", "%2F", "*", '"0"')
_HARD_TO_ENCODE = ("\0", "é", "\ud800", "__metadata__", "x" * 300)
_NOT_TEXT = (0, -1, 2**70, 0.5, None, True, b"a", (0, "a"))
AWKWARD_KEYS = (*_AWKWARD_TEXT, *_HARD_TO_ENCODE, *_NOT_TEXT)

_NAN_WITH_A_PAYLOAD = struct.unpack(">d", bytes.fromhex("7ff8000000000abc"))[0]
PLAIN_VALUES = (
    None,
    False,
    0,
    2**100,
    -(2**63),
    -0.0,
    float("inf"),
    1j,
    "",
    "\ud800",
    b"\xff\0",
    range(3),
    _NAN_WITH_A_PAYLOAD,
    frozenset({1, "a"}),
    np.float32(0.1),
    np.int8(-1),
)


def _with_gaps(values: NDArray[Any]) -> NDArray[Any]:
    spaced = np.zeros((*values.shape, 2), values.dtype)[..., 1]
    spaced[...] = values
    return spaced


STRIDES: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "C": np.copy,
    "Fortran": lambda values: values.copy(order="F"),
    "reversed": lambda values: values[::-1].copy()[::-1] if values.ndim else values.copy(),
    "gaps": _with_gaps,
}


def _mask(dtype: np.dtype[Any]) -> np.uint8:
    return np.uint8((1 << _BITS_IN_USE.get(dtype.name, 8)) - 1)


def from_bytes(data: bytes, dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Make an array of these bits, but for the padding of types smaller than a byte."""
    return (np.frombuffer(data, np.uint8) & _mask(dtype)).view(dtype).reshape(shape)


def noise(seed: int, shape: tuple[int, ...], dtype: DTypeLike = "float32") -> NDArray[Any]:
    """Give random bits, which no format can compress."""
    kind = np.dtype(dtype)
    size = prod(shape) * kind.itemsize
    data = np.random.PCG64(seed).random_raw(size // 8 + 1).view(np.uint8)[:size]
    data &= _mask(kind)
    return data.view(kind).reshape(shape)


def extremes(dtype: np.dtype[Any]) -> NDArray[Any]:
    """Give zeros of both signs, subnormals, infinities, limits, and NaNs with payloads."""
    width = dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
    if width == 1:
        words = list(range(256))
    else:
        # The first 16 bits hold the sign and the exponent. The last bit makes a subnormal of a
        # zero, and a NaN of an infinity.
        tops = (0, 0x8000, 0x7C00, 0x7F80, 0x7FF0, 0x7FFF, 0xFF80, 0xFFFF)
        shift = 8 * width - 16
        words = [(top << shift) | last_bit for top in tops for last_bit in (0, 1)]
    return from_bytes(np.array(words, f"u{width}").tobytes(), dtype, (-1,))


def hard_arrays(dtypes: Sequence[np.dtype[Any]]) -> list[NDArray[Any]]:
    """Give the extremes of each dtype, and each kind of shape and stride."""
    shapes = [(), (0,), (2, 0, 3), (1,), (1, 1)]
    return [
        *map(extremes, dtypes),
        *(noise(seed, shape) for seed, shape in enumerate(shapes)),
        *(restride(noise(7, (2, 3, 4))) for restride in STRIDES.values()),
    ]


def many_axes(dtype: DTypeLike = "float32") -> list[NDArray[Any]]:
    """Give arrays of up to six axes, among them some with equal sides, which hide a transpose."""
    shapes = [(2, 3, 4, 5), (3, 3, 3, 3), (2, 1, 3, 2, 4), (2, 3, 1, 2, 2, 3), (3, 3, 3)]
    return [noise(seed, shape, dtype) for seed, shape in enumerate(shapes)]


def near_twins() -> list[NDArray[Any]]:
    """Give arrays that differ in one inner element, or only in their shape."""
    values = noise(0, (300, 301))
    changed = values.copy()
    changed[123, 45] = 1
    return [values, changed, values.reshape(301, 300).copy()]


HUGE = (3, 1733, 1741)
"""Over 32 MiB of float32, with a tail after chunks of any round size."""
ROUND = (1024, 2048)
"""A whole number of chunks of any round size, as most real weights are."""
LARGE = [(1_100_003,), (2, 600_011), (70_001, 3)]
"""One long axis, rows of over a mebibyte, and many rows."""


def hard_names(count: int) -> list[str]:
    """Give identifiers whose order as text is not their order, or that differ only a little."""
    stem = "block_" * 50
    alike = [f"{stem}a", f"{stem}b", f"a_{stem}", f"b_{stem}", f"{stem}a{stem}", f"{stem}b{stem}"]
    return [*(f"layer_{number}" for number in range(count)), *alike, "w", "W", "w_", "w_0"]


def hard_trees() -> list[dict[Any, Any]]:
    """Give states with the containers, plain values and keys that tools most often change."""
    x, y, z, w = (noise(seed, (2,)) for seed in range(4))
    containers = {
        "tuple": (x, [y, (z,)]),
        "ordered": OrderedDict(b=w, a=1),
        "empty": [{}, [], (), set(), OrderedDict(), None],
        "void": {},
        "others": [Counter({3: 1}), deque([1], maxlen=2), defaultdict(list, a=[1])],
        "values": list(PLAIN_VALUES),
    }
    keys = {key: noise(seed, (1,)) for seed, key in enumerate(AWKWARD_KEYS)}
    return [containers, {"keys": keys, "a.b": x, "a/b": y, "a": {"b": z}}]


def unlike(tree: Any) -> Any:
    """Give a target for a tree: the same structure, in which every single value differs."""
    if isinstance(tree, np.ndarray):
        target = tree.copy(order="C")
        target.reshape(-1).view(np.uint8)[:: tree.itemsize] ^= 1
        return target
    if isinstance(tree, list | tuple):
        return type(tree)(map(unlike, tree))
    if isinstance(tree, dict | deque):
        container = copy(tree)
        for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
            container[key] = unlike(tree[key])
        return container
    return "stale"


def small_state(seed: int) -> dict[str, Any]:
    """Give a state that every format can write. Its names and shapes depend on the seed."""
    layer = {"kernel": noise(seed, (3 + seed % 2, 2)), "count": noise(seed, (2,), "int32")}
    return {"big": noise(seed, (4096,)), f"layer_{seed % 3}": layer}
