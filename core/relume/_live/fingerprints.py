"""Takes the fingerprints of live arrays where their values are, and not twice for the same ones."""

from collections.abc import Hashable, Sequence

import numpy as np
from xxhash import xxh3_128_intdigest

from relume._data.boxes import Box
from relume._data.digests import partial_fingerprint
from relume._data.leaf import Array
from relume._storage.threads import run_in_threads, usable_cores

_ELEMENTS_AT_ONCE = 1 << 20
_SHARED_FROM = 1 << 16
"""Fewer elements than this mostly hold the interpreter's lock, so they make one task together."""
_MAX_THREADS = 8
_MAX_KNOWN = 1 << 16

_known: dict[Hashable, int] = {}
"""Sums by place and content. Hashing is several times as fast as summing, and a base stays."""

_Part = tuple[list[int], Array, Box]


def partial_fingerprints(boxes: Sequence[tuple[Array, Box]]) -> list[int]:
    """Give the fingerprint of each box. Devices take their own while the host takes the rest."""
    started = [array.start_fingerprint(box) if box.size else None for array, box in boxes]
    sums: list[list[int]] = [[] for _ in boxes]
    on_host = [
        (own, array, part)
        for own, result, (array, box) in zip(sums, started, boxes, strict=True)
        if result is None
        for part in box.split(_ELEMENTS_AT_ONCE)
    ]
    small = [part for part in on_host if part[2].size < _SHARED_FROM]
    large = [[part] for part in on_host if part[2].size >= _SHARED_FROM]
    run_in_threads(_sum, [small, *large], min(usable_cores(), _MAX_THREADS, len(large)))
    return [
        (result() if result else sum(own)) % 2**64
        for own, result in zip(sums, started, strict=True)
    ]


def _sum(parts: list[_Part]) -> None:
    for sums, array, box in parts:
        values = np.ascontiguousarray(array.get(box)).reshape(-1)
        key = box, values.itemsize, xxh3_128_intdigest(values.view(np.uint8).data)
        if (total := _known.get(key)) is None:
            if len(_known) >= _MAX_KNOWN:
                _known.clear()
            total = _known[key] = partial_fingerprint(values, box)
        sums.append(total)
