"""Counts the bytes of leaves: to report a size, to bound memory, and to show progress."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from numpy.typing import NDArray

from relume import Leaf
from relume.plugin import Keys
from relume_tools._state.arrays import passed_through
from relume_tools._state.trees import leaves, rewrite

Advance = Callable[[int], None]
"""Takes the number of bytes done since the last call."""
Progress = Callable[[str, int], AbstractContextManager[Advance]]
"""How long work reports on itself: `with progress("Writing", total_bytes) as advance`."""


def stored_bytes(tree: Any) -> int:
    """Count the bytes that a save would write: tied leaves once, and omitted ones not at all."""
    found = [leaf for leaf in leaves(tree).values() if leaf.array and not leaf.omitted]
    return sum({storage_of(leaf): leaf.nbytes for leaf in found}.values())


def storage_of(leaf: Leaf) -> object:
    """Give something that is equal for tied leaves, and for no others."""
    return id(leaf) if leaf.array is None or leaf.array.storage is None else leaf.array.storage


def batches(named: dict[str, Leaf], limit: int) -> Iterator[dict[str, Leaf]]:
    """Divide leaves, in order, into groups of at most so many bytes, or of one larger leaf."""
    batch: dict[str, Leaf] = {}
    nbytes = 0
    for name, leaf in named.items():
        if batch and nbytes + leaf.nbytes > limit:
            yield batch
            batch, nbytes = {}, 0
        batch[name] = leaf
        nbytes += leaf.nbytes
    yield batch


def metered(tree: Any, advance: Advance) -> Any:
    """Have each leaf report the bytes that are read from it, until all have been read once."""

    def meter(keys: Keys, leaf: Any) -> Any:
        if not isinstance(leaf, Leaf) or leaf.omitted:
            return leaf
        unread = leaf.nbytes

        def count(values: NDArray[Any]) -> NDArray[Any]:
            nonlocal unread
            advance(max(0, min(unread, values.nbytes)))
            unread -= values.nbytes
            return values

        return passed_through(leaf, leaf.dtype, count)

    return rewrite(tree, meter)
