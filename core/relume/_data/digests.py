"""Two summaries of an array's bits: a checksum, and a fingerprint that adds up over shards."""

from collections.abc import Iterable, Sequence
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


def partial_fingerprints(parts: Sequence[tuple[Array, Box]]) -> list[int]:
    """Give the fingerprint of each box. Devices take their own, and all start before any ends."""
    started = [array.start_fingerprint(box) if box.size else None for array, box in parts]
    return [
        result() % 2**64 if result else partial_fingerprint(*part)
        for part, result in zip(parts, started, strict=True)
    ]


def partial_fingerprint(array: Array, box: Box) -> int:
    """Sum each element's bits times a weight for its position, modulo 2**64, on the host."""
    # Lanes of at most 32 bits leave room for any change to show in a 64-bit sum.
    lane = np.dtype(f"u{min(array.dtype.itemsize, 4)}")
    total = 0
    for part in box.split(_ELEMENTS_AT_ONCE):
        values = np.ascontiguousarray(array.get(part)).reshape(-1).view(lane)
        axes = [*zip(*part, strict=True), (0, values.size // part.size)]
        for axis, (start, size) in reversed(list(enumerate(axes))):
            if size == 1 and axis == len(part.shape):
                continue
            weights = scramble(np.arange(start, start + size), axis) | np.uint64(1)
            values = np.einsum("ij,j->i", values.reshape(-1, size), weights)
        total += int(values[0])
    return total % 2**64


def fingerprint(partials: Iterable[int]) -> str:
    return f"{sum(partials) % 2**64:016x}"
