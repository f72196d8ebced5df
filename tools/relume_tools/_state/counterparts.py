"""Finds the same leaf in another step, even if another tool wrote that one."""

from collections.abc import Iterable

from relume import Leaf
from relume_tools._state.names import segments


class Counterparts:
    """The leaves of one checkpoint, by name. It does not change."""

    def __init__(self, leaves: Iterable[Leaf]) -> None:
        self._by_name = {leaf.name: leaf for leaf in leaves}
        # In reverse, so that of the leaves of several ranks the first rank's is kept.
        self._by_segments = {segments(leaf.keys): leaf for leaf in reversed(self._by_name.values())}

    def of(self, leaf: Leaf) -> Leaf | None:
        """Give the leaf of this name, or else the first rank's with the same segments."""
        return self._by_name.get(leaf.name) or self._by_segments.get(segments(leaf.keys))
