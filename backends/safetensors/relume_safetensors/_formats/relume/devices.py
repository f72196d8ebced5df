"""Brings values from devices straight into the memory that is written, many copies to one wait."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume.plugin import Array, Box

Copy = tuple[Array, Box, NDArray[Any]]
"""A part of an array, and the host memory that is to hold it."""


@contextmanager
def pinned(memory: memoryview, arrays: Iterable[Array]) -> Iterator[None]:
    """Have memory registered with the devices of these arrays for a while."""
    with ExitStack() as stack:
        for pin in dict.fromkeys(array.pin_block for array in arrays):
            if pin:
                stack.callback(pin(np.frombuffer(memory, np.uint8)))
        yield


def copy_from_devices(groups: list[list[Copy]]) -> list[list[Copy]]:
    """Make the copies that devices take on, and give what is left of each group."""
    waits: set[Callable[[], object]] = set()
    # It waits even after an error, since a device must not write to memory that has been freed.
    with ExitStack() as stack:

        def start(array: Array, box: Box, out: NDArray[Any]) -> bool:
            wait = array.start_copy(box, out)
            if wait and wait not in waits:
                waits.add(wait)
                stack.callback(wait)
            return wait is not None

        return [[copy for copy in group if not start(*copy)] for group in groups]
