"""Moves data from a reader to each array's own device, with a bounded amount on its way."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume._contracts.placement import STAGED_BYTES, Donation, boxes_to_fill
from relume._data.boxes import Box
from relume._data.casts import cast, holds_every_value
from relume._data.copies import make_readable
from relume._data.errors import ContractError
from relume._data.leaf import Array, Leaf
from relume._formats.reader import Reader, Request, read_boxes
from relume._formats.reshaping.derived import Derivation, derivation_of, nowhere
from relume._restore.plan import Fill


@dataclass
class _Batch:
    """The boxes that are read in one call."""

    requests: list[Request] = field(default_factory=list)
    buffers: list[tuple[Fill, Box, NDArray[Any], NDArray[Any]]] = field(default_factory=list)
    """For each box: the array's buffer, and the memory that is read into. A cast needs two."""
    complete: list[Fill] = field(default_factory=list)
    """The fills that have no box in a later batch."""
    staged_bytes: int = 0
    is_last: bool = False


def transfer(
    reader: Reader, fills: Sequence[Fill], donation: Donation | None
) -> dict[Fill, object]:
    """Carry out the fills, and give each one's restored object."""
    # What a device is still writing to the target would land on top of the restored values.
    make_readable([fill.array for fill in fills if fill.array.staging == "chunks"])
    restored: dict[Fill, object] = {}
    reading: deque[tuple[_Batch, Future[None]]] = deque()
    # Two batches of derived leaves would each take their own scratch memory.
    has_derived = bool(_derived(fills))
    is_concurrent = reader.concurrent and not has_derived
    with ThreadPoolExecutor(2 if is_concurrent else 1) as pool:
        # One batch is read while the one before it goes to its devices. Frameworks keep their
        # settings per thread, so they are called only from this one.
        for batch in _batches(fills, has_derived=has_derived):
            if batch.is_last and not reading:
                reader.read(batch.requests)
                return _deliver(batch, donation)
            reading.append((batch, pool.submit(reader.read, batch.requests)))
            while len(reading) > (0 if batch.is_last else 1):
                earliest, read = reading.popleft()
                read.result()
                restored |= _deliver(earliest, donation)
    return restored


def source_values(reader: Reader, fill: Fill, box: Box) -> NDArray[Any]:
    """Give a box of the saved values for a fill. Do not change them."""
    if isinstance(fill.source, Leaf):
        return read_boxes(reader, [(fill.source, box)])[0]
    return fill.source


def cast_problems(reader: Reader, fills: Sequence[Fill]) -> Iterator[str]:
    """Try each cast that may lose a value, while the target is still untouched."""
    derived = _derived(fills)
    for fill in [f for f in fills if f.source.dtype != f.array.dtype or f in derived]:
        try:
            if fill in derived:
                _try_derived_casts(reader, fill, derived[fill])
            elif _may_lose(fill.source.dtype, fill.array.dtype):
                for box, _ in boxes_to_fill(fill.array, fill.source.dtype):
                    cast(source_values(reader, fill, box), fill.array.dtype, fill.label)
        except ContractError as error:
            yield str(error)


def _derived(fills: Sequence[Fill]) -> dict[Fill, Derivation]:
    return {
        fill: array
        for fill in fills
        if type(fill.source) is Leaf and type(array := fill.source.array) is Derivation
    }


def _may_lose(saved: np.dtype[Any], own: np.dtype[Any]) -> bool:
    return saved != own and not holds_every_value(own, saved)


def _try_derived_casts(reader: Reader, fill: Fill, derivation: Derivation) -> None:
    assert isinstance(fill.source, Leaf)
    own, parts = fill.array.dtype, (*derivation.leaves, derivation.kept)
    if any(_may_lose(part.dtype, own) for part in parts if part):
        boxes = [box for box in fill.array.boxes if box.size]
        try:
            reader.read([(fill.source, box, nowhere(box.shape, own)) for box in boxes])
        except ContractError as error:
            raise ContractError(f"{fill.label}: {error}") from error


def _boxes(array: Array, source: Leaf | NDArray[Any]) -> list[tuple[Box, int]]:
    """Cut a derived leaf as its parts lie in the file. Rows of `.T` would each need all of it."""
    derivation = derivation_of(source)
    if derivation is None or array.staging != "chunks":
        return boxes_to_fill(array, source.dtype)
    width = array.dtype.itemsize
    boxes = [box for box in array.boxes if box.size]
    parts = [part for box in boxes for part in derivation.view.split(box, STAGED_BYTES // width)]
    return [(part, part.size * width) for part in parts]


def _batches(fills: Sequence[Fill], *, has_derived: bool) -> Iterator[_Batch]:
    batch = _Batch()
    for fill in fills:
        array, source = fill.array, fill.source
        boxes = _boxes(array, source) if has_derived else boxes_to_fill(array, source.dtype)
        for box, nbytes in boxes:
            if nbytes and batch.staged_bytes and batch.staged_bytes + nbytes > STAGED_BYTES:
                yield batch
                batch = _Batch()
            batch.staged_bytes += nbytes
            buffer = array.buffer(box)
            values = buffer if source.dtype == array.dtype else np.empty(box.shape, source.dtype)
            if type(source) is Leaf:
                batch.requests.append((source, box, values))
            else:
                values[...] = source
            batch.buffers.append((fill, box, buffer, values))
        batch.complete.append(fill)
    batch.is_last = True
    yield batch


def _deliver(batch: _Batch, donation: Donation | None) -> dict[Fill, object]:
    for fill, box, buffer, values in batch.buffers:
        if values is not buffer:
            buffer[...] = cast(values, buffer.dtype, fill.label)
        fill.array.put(box, buffer)
    restored = {
        fill: donation.finish(fill.array) if donation else fill.array.finish()
        for fill in batch.complete
    }
    # The caller still holds the batch while the next one takes its memory.
    batch.buffers.clear()
    batch.requests.clear()
    return restored
