"""An open checkpoint, as a format gives it to the core."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from threading import Lock
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume._data.boxes import Box
from relume._data.digests import checksum
from relume._data.errors import CorruptError
from relume._data.leaf import Array, Leaf
from relume._data.record import Record
from relume._formats.slabs import copy_box, read_through
from relume._formats.unreadable import require_readable

Request = tuple[Leaf, Box, NDArray[Any]]


class Reader:
    """Reads the leaves of a record. The core asks only for those in `record.stored`.

    For a record from `decode_manifest`, pass `fetch`, which gives one leaf by its `name`; this
    class verifies it. It gives all the values, or an `Array` that reads them on demand, of which
    only a slab is then in memory at a time. For a record from `foreign_record`, pass nothing. A
    format that can verify a part of a leaf by itself overrides `read`.

    A subclass may add `verify_share(rank, ranks)`, which describes the damage in one rank's share
    of the data. The shares must cover it all. Without it, `Run.resume` divides the work by leaf.
    """

    concurrent: bool = False
    """Whether `read` may be called from two threads at once."""
    files: Mapping[str, bytes] = MappingProxyType({})
    """What was saved as `files=`, by name. Each is read and verified when it is asked for."""

    def __init__(
        self,
        record: Record,
        fetch: Callable[[Leaf], NDArray[Any] | Array] | None = None,
        where: object = "the checkpoint",
    ) -> None:
        self.record = record
        """What the checkpoint holds."""
        self.checksummed = not record.foreign
        """Whether `verify` would notice a changed bit."""
        self._fetch, self._where = fetch, where
        self._last: tuple[Leaf, NDArray[Any]] | None = None
        self._sound: dict[Leaf, Array] = {}
        """The arrays that have been read through, and whose parts need no second check."""

    def name_after(self, target: object) -> None:
        """Replace `record` by one that is shaped as a restore's target, if the file has no names.

        It is not called if the user has passed `sources`.
        """

    def probe(self, wanted: Sequence[tuple[Leaf, Box]]) -> None:
        """Raise for any damage that shows without reading the data, before a target changes.

        This one refuses a leaf that is `Unreadable`.
        """
        for leaf, _ in wanted:
            require_readable(leaf)

    def read(self, requests: Sequence[Request]) -> None:
        """Fill each buffer, which has the leaf's dtype and any strides, with a non-empty box."""
        for leaf, box, out in requests:
            if self._fetch:
                self._read_verified(self._fetch, leaf, box, out)
            elif leaf.array and len(leaf.array.boxes) == 1:
                copy_box(leaf.array, box, out)
            else:
                out[...] = leaf.read()[box.slices()]

    def verify(self, leaves: Sequence[Leaf]) -> list[str]:
        """Read these leaves through, and describe each piece of damage."""
        damage = []
        self._sound.clear()
        for leaf in leaves:
            try:
                self.probe([(leaf, Box.whole(leaf.shape))])
                for box in Box.whole(leaf.shape).split(1 << 24):
                    self.read([(leaf, box, np.empty(box.shape, leaf.dtype))])
                    if leaf in self._sound:
                        break
            except CorruptError as error:
                damage.append(str(error))
        return damage

    def verify_files(self) -> list[str]:
        """Describe each way in which what stands in the folder differs from `files`."""
        return []

    def close(self) -> None:
        """Release the files. An override calls this too."""
        self._last = None

    def _read_verified(
        self, fetch: Callable[[Leaf], NDArray[Any] | Array], leaf: Leaf, box: Box, out: NDArray[Any]
    ) -> None:
        if leaf in self._sound and box.shape != leaf.shape:
            copy_box(self._sound[leaf], box, out)
            return
        # Another thread may replace `_last` at any moment.
        last = self._last
        if last is None or last[0] is not leaf:
            last = self._last = None
            stored = fetch(leaf)
            if isinstance(stored, Array):
                self._require_saved(leaf, stored, read_through(stored, box, out))
                self._sound[leaf] = stored
                return
            self._require_saved(leaf, stored, [stored])
            last = self._last = leaf, stored
        out[...] = last[1][box.slices()]

    def _require_saved(
        self, leaf: Leaf, stored: NDArray[Any] | Array, values: Iterable[NDArray[Any]]
    ) -> None:
        fits = (stored.shape, stored.dtype) == (leaf.shape, leaf.dtype)
        if not fits or leaf.checksum not in (None, checksum(values)):
            raise CorruptError(
                f"{self._where} is damaged: the data of {leaf.name} is not what was saved; "
                "use another copy"
            )


class _SavedArray(Array):
    """A leaf of an open checkpoint, read on demand. Those of one reader share the lock."""

    def __init__(self, reader: Reader, leaf: Leaf, lock: Lock) -> None:
        super().__init__(leaf.shape, leaf.dtype)
        self.storage = self._leaf = leaf
        self._reader, self._lock = reader, lock

    def get(self, box: Box) -> NDArray[Any]:
        with nullcontext() if self._reader.concurrent else self._lock:
            return read_boxes(self._reader, [(self._leaf, box)])[0]


def read_boxes(reader: Reader, wanted: Iterable[tuple[Leaf, Box]]) -> list[NDArray[Any]]:
    wanted = list(wanted)
    # A file that claims sizes it does not have is refused before any memory is taken.
    reader.probe(wanted)
    requests = [(leaf, box, np.empty(box.shape, leaf.dtype)) for leaf, box in wanted]
    reader.read([request for request in requests if request[2].size])
    return [out for _, _, out in requests]


def bind_arrays(reader: Reader) -> None:
    """Give each leaf an array that reads it on demand."""
    record, lock = reader.record, Lock()
    for leaf in record.leaves.values():
        if leaf.array is None and not leaf.omitted:
            leaf.array = _SavedArray(reader, record.owner(leaf), lock)
