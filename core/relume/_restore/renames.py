"""Notices slots that stay behind when `sources` gives their weight another's values.

A slot in a pytree, as optax has them, is matched by its own path. Where the old name is gone, it is
missing. Where weights swap names, it would take the other weight's moments in silence.
"""

from collections.abc import Iterator

from relume._data.leaf import Leaf
from relume._data.paths import loosen
from relume._formats.reshaping.derived import parts_of
from relume._live.node import Node
from relume._restore.following import is_companion

_Names = tuple[str, ...]


class Renames:
    """The renamed weights and the slots that one restore has matched in the stage of the models."""

    def __init__(self) -> None:
        self._weights: dict[_Names, tuple[Node, Leaf]] = {}
        """By the shortest end of the weight's path that is not the end of its leaf's."""
        self._slots: list[tuple[Node, Leaf]] = []

    def note(self, node: Node, leaf: Leaf) -> None:
        leaf = parts_of(leaf)[0]
        if is_companion(node):
            self._slots.append((node, leaf))
        elif leaf.path != node.path:
            saved = {*_endings(leaf.path)}
            if ending := next((end for end in _endings(node.path) if end not in saved), None):
                self._weights[ending] = node, leaf

    def left_behind(self) -> Iterator[str]:
        """Warn once of each renamed weight with a slot that is read from under its new name."""
        for slot, leaf in self._slots if self._weights else ():
            shared = {*_endings(slot.path)} & {*_endings(leaf.path)}
            for ending in sorted(end for end in shared if end in self._weights):
                weight, source = self._weights[ending]
                if leaf.shape == source.shape:
                    del self._weights[ending]
                    yield (
                        f"{weight.label} comes from {source.path}, but {slot.label} comes from "
                        f"{leaf.path}; rename its slots in sources= too, or leave the optimizer "
                        "out of the target"
                    )


def _endings(path: str) -> list[_Names]:
    """Give the ends of a path, the shortest first."""
    names = tuple(loosen(path).split("/"))
    return [names[-length:] for length in range(1, len(names) + 1)]
