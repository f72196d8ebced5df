"""The fingerprint of docs/reference/format.md, taken on an accelerator so that 8 bytes cross."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from relume.plugin import Box
from relume_jax import _private


def start_fingerprint(shard: Any, held: Box, box: Box) -> Callable[[], int]:
    """Sum a box of the array on one device that holds the box `held`."""
    # The caller's own mesh would claim the computation for all of its devices.
    alone = jax.sharding.Mesh(np.array([shard.device]), "device")
    with _private.with_64_bits(), jax.set_mesh(alone):
        total = _compiled(shard, held, box)
    return lambda: int(jax.device_get(total))


def _weighted_sum(shard: Any, held: Box, box: Box) -> Any:
    values = shard[box.slices(held)]
    # An element of two lanes gains an axis.
    lanes = jax.lax.bitcast_convert_type(values, np.dtype(f"u{min(values.dtype.itemsize, 4)}"))
    sums = lanes.astype(np.uint64)
    for axis in reversed(range(lanes.ndim)):
        start = box.offset[axis] if axis < values.ndim else 0
        weights = _weights(axis, start, lanes.shape[axis])
        sums = (sums * jnp.broadcast_to(weights, sums.shape)).sum(-1)
    return sums


def _weights(axis: int, start: int, size: int) -> Any:
    """Give SplitMix64's output for each coordinate, made odd."""
    mixed = jnp.arange(size, dtype=np.uint64) + np.uint64(start + (axis << 48) + 1)
    for factor, shift in (
        (0x9E3779B97F4A7C15, 30),
        (0xBF58476D1CE4E5B9, 27),
        (0x94D049BB133111EB, 31),
    ):
        mixed *= np.uint64(factor)
        mixed ^= mixed >> np.uint64(shift)
    return mixed | np.uint64(1)


_compiled = jax.jit(_weighted_sum, static_argnums=(1, 2))
