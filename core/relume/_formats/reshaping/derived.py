"""Derived leaves: views in the form of a `Leaf`, so that they are matched and read like any other.

They are in no record, and only a `DerivedReader` can read them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from relume._data.boxes import Box, Shape
from relume._data.errors import ContractError
from relume._data.leaf import Array, Leaf
from relume._data.packed import is_packed
from relume._data.record import Record
from relume._formats.reader import Reader, Request
from relume._formats.reshaping.resolve import resolve
from relume._formats.reshaping.source import Source
from relume._formats.reshaping.views import Gather, Grown, Stored, View
from relume._formats.slabs import slab_bytes

_MOST_ROOM = 16 << 20


@dataclass(frozen=True, eq=False)
class Derivation(Array):
    """What stands in the `array` of a derived leaf."""

    view: View
    leaves: Sequence[Leaf]
    """The saved leaves that it is made of."""
    source: Source | None
    """None for a leaf that only grows."""

    @property
    def kept(self) -> Array | None:
        """The live array that gives the values beyond the saved ones."""
        return self.view.rest if isinstance(self.view, Grown) else None


def derivation_of(leaf: object) -> Derivation | None:
    return leaf.array if type(leaf) is Leaf and type(leaf.array) is Derivation else None


def parts_of(leaf: Leaf) -> Sequence[Leaf]:
    """Give the saved leaves that a leaf is made of: itself, unless it is derived."""
    derivation = derivation_of(leaf)
    return derivation.leaves if derivation else (leaf,)


def derive(source: Source, saved: Mapping[str, object], record: Record) -> Leaf:
    """Give the leaf for a `Source`, given what is saved at each of its paths.

    It has the dtype of its first part. See `require_one_dtype`.
    """
    leaves = {path: _require_array(path, value) for path, value in saved.items()}
    view = resolve(source, lambda path: Stored(record.owner(leaves[path])))
    return _leaf_for(Derivation(view, [*dict.fromkeys(leaves.values())], source))


def grown(leaf: Leaf, shape: Shape, rest: Array | None, record: Record) -> Leaf:
    inner = derivation_of(leaf) or Derivation(Stored(record.owner(leaf)), [leaf], None)
    return _leaf_for(replace(inner, view=Grown(inner.view, shape, rest)))


def require_one_dtype(leaf: Leaf, remedy: str) -> None:
    """Refuse to join leaves of several dtypes where nothing says which to convert them to."""
    first, *others = parts_of(leaf)
    for other in others:
        if other.dtype.name != first.dtype.name:
            raise ContractError(
                f"{first.path} has the dtype {first.dtype}, and {other.path} has {other.dtype}; "
                f"{remedy}"
            )


def _leaf_for(derivation: Derivation) -> Leaf:
    first, shape = derivation.leaves[0], derivation.view.shape
    return replace(first, shape=shape, array=derivation, tied_to=None, checksum=None, notes=None)


def _require_array(path: str, saved: object) -> Leaf:
    if type(saved) is not Leaf or is_packed(saved.variant):
        what = "records or bytes" if type(saved) is Leaf else f"a {type(saved).__name__}"
        raise ContractError(
            f"the steps of a Source take numeric arrays, and the checkpoint has {what} at "
            f"{path!r}; name one leaf"
        )
    if saved.omitted:
        raise ContractError(
            f"{saved.path} was omitted from the checkpoint, so a Source cannot read it; restore "
            "it from the base, and name it in keep= here"
        )
    return saved


class DerivedReader(Reader):
    """Another reader, with derived leaves too. It converts those to the dtype of each buffer."""

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader.record)
        self._reader, self.concurrent = reader, reader.concurrent

    def probe(self, wanted: Sequence[tuple[Leaf, Box]]) -> None:
        if not [leaf for leaf, _ in wanted if type(leaf.array) is Derivation]:
            self._reader.probe(wanted)
            return
        stored: list[tuple[Leaf, Box]] = []
        for leaf, box in wanted:
            if (derivation := derivation_of(leaf)) is None:
                stored.append((leaf, box))
            elif box.size:
                stored += derivation.view.needs(box)
        self._reader.probe(stored)

    def read(self, requests: Sequence[Request]) -> None:
        derived = [leaf.array for leaf, _, _ in requests if type(leaf.array) is Derivation]
        if not derived:
            self._reader.read(requests)
            return
        largest = max(leaf.nbytes for derivation in derived for leaf in derivation.leaves)
        gather = Gather(self._reader, self._room_beside(largest))
        for leaf, box, out in requests:
            if derivation := derivation_of(leaf):
                derivation.view.read(box, out, gather)
            else:
                gather.add(leaf, box, out)
        gather.send()

    def _room_beside(self, leaf_bytes: int) -> int:
        """Give the bytes of scratch memory that keep a read within the size of its largest leaf."""
        if self._reader._fetch or self.record.foreign:
            return slab_bytes(leaf_bytes)  # The reader holds a slab too, or the whole leaf.
        # The default format verifies blocks, which smaller requests would read several times.
        return min(_MOST_ROOM, leaf_bytes * 3 // 4)


def nowhere(shape: Shape, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """Give a buffer of any size that takes the memory of one element, for a trial read."""
    return np.ndarray(shape, dtype, bytearray(dtype.itemsize), strides=(0,) * len(shape))
