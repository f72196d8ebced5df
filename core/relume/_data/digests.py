"""Two summaries of an array's bits: a checksum, and a fingerprint that adds up over shards."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from relume._data.boxes import Box, scramble
from relume._data.leaf import Array

_ELEMENTS_AT_ONCE = 1 << 20


def checksum(parts: Iterable[NDArray[Any]]) -> str:
    digest = xxh3_64()
    for part in parts:
        digest.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def checksum_of(array: Array, boxes: Iterable[Box]) -> str:
    return checksum(array.get(part) for box in boxes for part in box.split(_ELEMENTS_AT_ONCE))


def partial_fingerprint(values: NDArray[Any], box: Box) -> int:
    """Sum each element's bits times a weight for its position, modulo 2**64.

    `values` are those of a non-empty box, flat and in C order.
    """
    # Lanes of at most 32 bits leave room for any change to show in a 64-bit sum.
    sums = values.view(f"u{min(values.itemsize, 4)}")
    axes = [*zip(*box, strict=True), (0, sums.size // box.size)]
    for axis, (start, size) in reversed(list(enumerate(axes))):
        if size == 1 and axis == len(box.shape):
            continue
        weights = scramble(np.arange(start, start + size), axis) | np.uint64(1)
        sums = np.einsum("ij,j->i", sums.reshape(-1, size), weights)
    return int(sums[0])


def fingerprint(partials: Iterable[int]) -> str:
    return f"{sum(partials) % 2**64:016x}"
