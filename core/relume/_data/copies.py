"""Reading arrays on devices: all the work is started, and then each device has one wait."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume._data.boxes import Box
from relume._data.leaf import Array, Wait


def make_readable(arrays: Iterable[Array]) -> None:
    """Have the values ready for other threads. Call it on the caller's, before they start."""
    for wait in dict.fromkeys([array.start_reading() for array in arrays]):
        if wait is not None:
            wait()


class Copies:
    """The copies to the host that are under way. They are complete when the `with` block ends.

    It waits even after an error, since a device must not write to memory that has been freed.
    """

    def __init__(self) -> None:
        self._waits: dict[Wait, None] = {}

    def start(self, array: Array, box: Box, out: NDArray[Any]) -> bool:
        """Say whether the array has taken the copy on. If not, it is the caller's to make."""
        wait = array.start_copy(box, out)
        if wait is not None:
            self._waits[wait] = None
        return wait is not None

    def __enter__(self) -> Copies:
        return self

    def __exit__(self, *error: object) -> None:
        waits, self._waits = self._waits, {}
        _call_all(list(waits))


class Pinning:
    """One block of host memory, as devices have registered it.

    Call `release`, or drop this object, when the block is given up.
    """

    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self._memory = memory
        self._undo: dict[object, Callable[[], object]] = {}
        self.release = weakref.finalize(self, _unpin, self._undo, memory)
        # A save may be pending as Python exits, and the driver lets go of the memory then anyway.
        self.release.atexit = False

    def cover(self, arrays: Iterable[Array]) -> None:
        """Register the block for those of these arrays' devices that do not have it yet."""
        for array in arrays:
            if (pin := array.pin_block) is not None and pin not in self._undo and self._memory.size:
                self._undo[pin] = pin(self._memory)


def _unpin(undo: dict[object, Callable[[], object]], memory: NDArray[np.uint8]) -> None:
    """The memory is an argument so that it outlives its registration."""
    _call_all(list(undo.values()))


def _call_all(functions: list[Callable[[], object]]) -> None:
    """Call each in order, whichever of them raises."""
    with ExitStack() as stack:
        for function in reversed(functions):
            stack.callback(function)
