"""The fingerprint of docs/reference/format.md, taken on a CUDA device so that 8 bytes cross.

torch has no unsigned 64-bit arithmetic. Signed sums and products wrap around to the same bits.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from operator import add

import torch

from relume.plugin import Box
from relume_torch._framework.cuda import catch_up, packed

_ELEMENTS_AT_ONCE = 1 << 23
_MAX_KEPT_WEIGHTS = 1 << 15
_LANES = {1: torch.uint8, 2: torch.uint16}


def start_fingerprint(values: torch.Tensor, offset: tuple[int, ...]) -> Callable[[], int]:
    """Sum the part of an array that begins at `offset`."""
    total = torch.zeros(1, dtype=torch.int64, device=values.device)
    for part in Box.whole(tuple(values.shape)).split(_ELEMENTS_AT_ONCE):
        total += _weighted_sum(packed(values[part.slices()]), tuple(map(add, offset, part.offset)))
    on_host = total.to("cpu", non_blocking=True)
    stream = torch.cuda.current_stream(values.device)

    def result() -> int:
        catch_up(stream)
        return int(on_host)

    return result


def _weighted_sum(values: torch.Tensor, offset: tuple[int, ...]) -> torch.Tensor:
    flat = values.as_strided([values.numel()], [1])
    sums = flat.view(_LANES.get(values.itemsize, torch.uint32)).to(torch.int64)
    axes = [*zip(offset, values.shape, strict=True)]
    if len(sums) > len(flat):
        axes.append((0, len(sums) // len(flat)))
    for axis, (start, size) in reversed(list(enumerate(axes))):
        weigh = _kept_weights if size <= _MAX_KEPT_WEIGHTS else _weights
        sums = sums.view(-1, size).mul_(weigh(axis, start, size, values.device)).sum(1)
    return sums


def _weights(axis: int, start: int, size: int, device: torch.device) -> torch.Tensor:
    """Give SplitMix64's output for each coordinate, made odd."""
    first = start + (axis << 48) + 1
    mixed = torch.arange(size, device=device).add_(first)
    for factor, shift in (
        (0x9E3779B97F4A7C15, 30),
        (0xBF58476D1CE4E5B9, 27),
        (0x94D049BB133111EB, 31),
    ):
        mixed *= factor - 2**64
        # The mask clears the copies of the sign bit.
        mixed ^= (mixed >> shift).bitwise_and_(2 ** (64 - shift) - 1)
    return mixed.bitwise_or_(1)


_kept_weights = lru_cache(maxsize=256)(_weights)
"""A model's layers share a few lengths, and each set of weights takes 15 kernels."""
