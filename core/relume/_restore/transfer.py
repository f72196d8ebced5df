"""Moves data from a reader to each array's own device, with a bounded amount on its way."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from relume._data.boxes import Box
from relume._data.errors import ContractError
from relume._data.record import Leaf
from relume._formats.reader import Reader, Request
from relume._live.walk import Node
from relume._plugins.roles import Array

_STAGED_BYTES = 32 << 20


class Load(Struct):
    """An array to fill from a stored leaf or a saved number, and the nodes that then hold it."""

    nodes: list[Node]
    array: Array
    source: Leaf | NDArray[Any]


@dataclass
class _Batch:
    requests: list[Request] = field(default_factory=list)
    buffers: list[tuple[Load, Box, NDArray[Any], NDArray[Any]]] = field(default_factory=list)
    complete: list[Load] = field(default_factory=list)
    staged: int = 0


def transfer(reader: Reader, loads: Sequence[Load], spared: set[Hashable] | None) -> None:
    """Carry out the loads. Unless `spared` is None, free what they replace, but for that memory."""
    waiting: deque[tuple[_Batch, Future[None]]] = deque()
    with ThreadPoolExecutor(2 if reader.concurrent else 1) as pool:
        # One batch is read while the one before it goes to its devices. Frameworks keep their
        # settings per thread, so they are called only from this one.
        for batch, is_last in _batches(loads):
            if is_last and not waiting:
                reader.read(batch.requests)
                _deliver(batch, spared)
                return
            waiting.append((batch, pool.submit(reader.read, batch.requests)))
            while len(waiting) > (0 if is_last else 1):
                waiting[0][1].result()
                _deliver(waiting.popleft()[0], spared)


def _batches(loads: Sequence[Load]) -> Iterator[tuple[_Batch, bool]]:
    batch = _Batch()
    for load in loads:
        array, source = load.array, load.source
        converting = source.dtype is not array.dtype and source.dtype != array.dtype
        direct = array.staging == "none" and not converting
        boxes = array.boxes
        width = array.dtype.itemsize + source.dtype.itemsize * converting
        if converting or array.staging == "chunks":
            boxes = [part for box in boxes for part in box.split(_STAGED_BYTES // width)]
        for box in boxes:
            if 0 in box.shape:
                continue
            if not direct:
                if batch.staged and batch.staged + box.size * width > _STAGED_BYTES:
                    yield batch, False
                    batch = _Batch()
                batch.staged += box.size * width
            buffer = array.buffer(box)
            values = np.empty(box.shape, source.dtype) if converting else buffer
            if type(source) is Leaf:
                batch.requests.append((source, box, values))
            else:
                values[...] = source
            batch.buffers.append((load, box, buffer, values))
        batch.complete.append(load)
    yield batch, True


def _deliver(batch: _Batch, spared: set[Hashable] | None) -> None:
    for load, box, buffer, values in batch.buffers:
        if values is not buffer:
            _cast(load, values, buffer)
        load.array.put(box, buffer)
    for load in batch.complete:
        array = load.array
        if spared is not None and array.replaces is not None and spared.isdisjoint(array.memory()):
            array.release()
        value = array.finish()
        if spared is not None:
            # A Build may put this very array in another place of the target.
            spared.update((id(value), *array.memory()))
        for node in load.nodes:
            node.fresh = node.fresh or value is not node.value
            node.value = value
    batch.buffers.clear()
    batch.requests.clear()


def _cast(load: Load, values: NDArray[Any], buffer: NDArray[Any]) -> None:
    if "int" in buffer.dtype.name:
        import ml_dtypes

        limits = ml_dtypes.iinfo(buffer.dtype)  # type: ignore[no-untyped-call]
        exact = values if values.dtype.kind in "biu" else values.astype(np.float64)
        if not limits.min - 1 < exact.min().item() <= exact.max().item() < limits.max + 1:
            raise ContractError(
                f"{load.nodes[0].label}: its {values.dtype} values do not fit {buffer.dtype}; "
                "give the target a wider dtype"
            )
    # ml_dtypes converts some of its types to each other only by way of a standard one.
    if not np.can_cast(values.dtype, buffer.dtype, "unsafe"):
        values = values.astype(np.float64)
    np.copyto(buffer, values, casting="unsafe")
