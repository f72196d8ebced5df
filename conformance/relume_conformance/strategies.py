"""Hypothesis strategies for what a checkpoint must keep. Backend authors may use them too."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from itertools import pairwise, product
from math import prod
from typing import Any

import numpy as np
from hypothesis import strategies as st
from numpy.typing import NDArray

from relume.plugin import Box
from relume_conformance._inputs.samples import (
    AWKWARD_KEYS,
    DTYPES,
    PLAIN_VALUES,
    STRIDES,
    from_bytes,
)

__all__ = [
    "arrays",
    "dtypes",
    "keys",
    "layouts",
    "masks",
    "plain_values",
    "shapes",
    "ties",
    "trees",
]


def dtypes() -> st.SearchStrategy[np.dtype[Any]]:
    """Every numeric dtype of PyTorch, JAX and TensorFlow, with bfloat16 and the smaller ones."""
    return st.sampled_from(DTYPES)


def shapes(min_dims: int = 0, min_side: int = 0) -> st.SearchStrategy[tuple[int, ...]]:
    """Small shapes of up to three axes. By default they include 0-d and empty ones."""
    # Zero comes last, so that a failing array does not shrink to an empty one.
    allowed = [side for side in (1, 2, 3, 4, 5, 0) if side >= min_side]
    sides = st.sampled_from(allowed or [min_side])
    return st.lists(sides, min_size=min_dims, max_size=max(3, min_dims)).map(tuple)


@st.composite
def arrays(
    draw: st.DrawFn,
    dtype: st.SearchStrategy[np.dtype[Any]] | None = None,
    shape: st.SearchStrategy[tuple[int, ...]] | None = None,
) -> NDArray[Any]:
    """NumPy arrays of raw bit patterns, in C order, in Fortran order, reversed or with gaps."""
    kind = draw(dtypes() if dtype is None else dtype)
    sides = draw(shapes() if shape is None else shape)
    size = prod(sides) * kind.itemsize
    values = from_bytes(draw(st.binary(min_size=size, max_size=size)), kind, sides)
    return STRIDES[draw(st.sampled_from(list(STRIDES)))](values)


def keys() -> st.SearchStrategy[Any]:
    """Dict keys: ordinary names, text that reads as a path or a number, and other types."""
    return st.sampled_from(AWKWARD_KEYS) | st.text('ab0./%*" é', max_size=4) | st.integers(-2, 3)


def plain_values() -> st.SearchStrategy[Any]:
    """Values that are not arrays: numbers of any size and bits, text, bytes, sets and None."""
    return (
        st.sampled_from(PLAIN_VALUES)
        | st.integers()
        | st.floats()
        | st.text("a\0\né😀", max_size=4)
        | st.binary(max_size=4)
    )


def trees(leaves: st.SearchStrategy[Any] | None = None) -> st.SearchStrategy[dict[Any, Any]]:
    """Dicts of items that nest every built-in container, empty ones included.

    By default the leaves are arrays and plain values.
    """

    def containers(children: st.SearchStrategy[Any]) -> st.SearchStrategy[Any]:
        mappings = st.dictionaries(keys(), children, max_size=3)
        sequences = st.lists(children, max_size=3)
        return st.one_of(
            mappings,
            sequences,
            sequences.map(tuple),
            mappings.map(OrderedDict),
            sequences.map(lambda items: deque(items, maxlen=4)),
            mappings.map(lambda items: defaultdict(list, items)),
            st.lists(keys(), max_size=3).map(Counter),
        )

    nodes = st.recursive(
        arrays() | plain_values() if leaves is None else leaves, containers, max_leaves=5
    )
    return st.dictionaries(keys(), nodes, min_size=1, max_size=3)


@st.composite
def ties(
    draw: st.DrawFn, names: Iterable[str], values: st.SearchStrategy[NDArray[Any]] | None = None
) -> dict[str, NDArray[Any]]:
    """An array for each name, where several names may hold the very same array."""
    fresh = arrays(shape=shapes(min_side=1)) if values is None else values
    named: dict[str, NDArray[Any]] = {}
    for name in names:
        twin = draw(st.sampled_from([None, *named]))
        named[name] = draw(fresh) if twin is None else named[twin]
    return named


def masks(names: Iterable[str]) -> st.SearchStrategy[dict[str, bool]]:
    """For each name, whether it trains."""
    ordered = list(names)
    flags = st.tuples(*(st.booleans() for _ in ordered))
    return flags.map(lambda drawn: dict(zip(ordered, drawn, strict=True)))


@st.composite
def layouts(draw: st.DrawFn, shape: tuple[int, ...], ranks: int = 1) -> list[list[Box]]:
    """The boxes that each rank holds. They tile the shape unevenly, and some may be replicas."""
    spans = []
    for side in shape:
        cuts = draw(st.sets(st.integers(0, side), max_size=2))
        spans.append(list(pairwise(sorted({0, side, *cuts}))))
    held: list[list[Box]] = [[] for _ in range(ranks)]
    for cell in product(*spans):
        box = Box(tuple(start for start, _ in cell), tuple(stop - start for start, stop in cell))
        for rank in draw(st.sets(st.integers(0, ranks - 1), min_size=1, max_size=2)):
            held[rank].append(box)
    return held
