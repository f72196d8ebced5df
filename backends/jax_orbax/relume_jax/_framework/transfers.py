"""Shards on their way to the host. JAX would keep each copy for as long as the array lives."""

from __future__ import annotations

import re
from functools import cache
from threading import Lock
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from relume.plugin import Box


def is_host(device: Any) -> bool:
    return bool(device.platform == "cpu")


@cache
def is_packed(dtype: np.dtype[Any]) -> bool:
    """Say whether JAX holds the dtype in less than the byte that NumPy gives it."""
    return bool(re.fullmatch(r"u?int[124]|float[46]_\w+", dtype.name))


class Transfers:
    """The host copies of one array's shards. Each lasts until all of it has been taken."""

    def __init__(self) -> None:
        self._aliases: dict[Box, Any] = {}
        self._untaken: dict[Box, int] = {}
        self._lock = Lock()

    def start(self, shard: Any, held: Box) -> Any:
        with self._lock:
            if held not in self._aliases:
                # The copy is cached on this second name for the memory, and goes when that does.
                alias = jax.make_array_from_single_device_arrays(
                    shard.shape, shard.sharding, [shard]
                )
                alias.copy_to_host_async()
                self._aliases[held], self._untaken[held] = alias, held.size
            return self._aliases[held]

    def take(self, shard: Any, held: Box, elements: int) -> NDArray[Any]:
        """Give a whole shard, of which the caller uses so many elements."""
        values = np.asarray(self.start(shard, held))
        with self._lock:
            self._untaken[held] -= elements
            if self._untaken[held] <= 0:
                self._aliases.pop(held, None)
        return values
