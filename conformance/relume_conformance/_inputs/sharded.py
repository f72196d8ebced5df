"""An array that the suite can hold in parts, watch as it is read, and make fail."""

import errno
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

from numpy.typing import NDArray

from relume.plugin import Array, Box
from relume_conformance._harness.compare import require


class Sharded(Array):
    """An array of which this process holds some boxes. `on_read` runs before each read of one."""

    distributed = True

    def __init__(
        self,
        values: NDArray[Any],
        boxes: Sequence[Box] | None = None,
        on_read: Callable[[], object] | None = None,
    ) -> None:
        super().__init__(values.shape, values.dtype, values)
        if boxes is not None:
            self.boxes = boxes
        self._on_read = on_read

    def get(self, box: Box) -> NDArray[Any]:
        if self._on_read:
            self._on_read()
        return self.buffer(box)

    def buffer(self, box: Box) -> NDArray[Any]:
        require(self._holds(box), f"{box} was asked of an array that holds only {self.boxes}")
        part: NDArray[Any] = self.value[box.slices()]
        return part

    def _holds(self, box: Box) -> bool:
        if box.size == 0 or box.shape == ():
            return True
        return any(box.intersect(own) == box for own in self.boxes)


def inner_boxes(shape: tuple[int, ...]) -> list[Box]:
    """Give the last element, and a box that touches no edge of an axis that is long enough."""
    last = Box(tuple(side - 1 for side in shape), (1,) * len(shape))
    offset = tuple(int(side > 1) for side in shape)
    inner = Box(offset, tuple(max(1, side - 2) for side in shape))
    return [inner] if inner.intersect(last) else [inner, last]


def watched(state: dict[str, Any], on_read: Callable[[], object]) -> dict[str, Any]:
    """Give a `small_state` in which each read of the largest array first calls `on_read`."""
    return state | {"big": Sharded(state["big"], on_read=on_read)}


def fail_at(reads: int, kind: type[Exception] = OSError) -> Callable[[], None]:
    """Give a function that raises from its call number `reads` on, counting from 0."""
    calls = count()

    def read() -> None:
        if next(calls) >= reads:
            raise kind(errno.EIO, "the array's device failed")

    return read
