"""The `grow` option: which arrays may be larger than their leaves."""

from collections.abc import Hashable

from relume._data.errors import ContractError
from relume._data.leaf import Leaf
from relume._data.patterns import Patterns
from relume._formats.reshaping.derived import derivation_of
from relume._live.node import Node
from relume._restore.following import Following, is_companion


class Growth:
    """Decides for one restore. A tied array grows if a pattern covers any one of its names."""

    def __init__(self, patterns: Patterns, following: Following) -> None:
        self._patterns, self._following = patterns, following
        self._named: set[Hashable] = set()
        """The storages that a pattern has covered."""
        self._on_trust: list[tuple[Node, Leaf]] = []
        """The arrays that were let grow, in case a name that comes later is covered."""

    def note(self, node: Node) -> None:
        """Take each array, so that a pattern is no typo just because nothing has grown."""
        assert node.array
        if self._patterns.match(node.path) is not None and node.array.storage is not None:
            self._named.add(node.array.storage)

    def admit(self, node: Node, leaf: Leaf) -> bool:
        """Let an array take a leaf of another shape, if it may. See `unnamed`."""
        array = node.array
        assert array
        if not self._patterns or not _fits_inside(leaf, node):
            return False
        is_named = self._patterns.match(node.path) is not None
        if is_companion(node):
            return is_named or self._following.grows(node, leaf)
        if array.abstract and is_named:
            raise ContractError(
                f"it grows from {leaf.shape} to {array.shape}, and has no values to keep in the "
                "rest; give this array its first values before the restore"
            )
        if is_named:
            return True
        if array.abstract or array.storage is None:
            return False
        self._on_trust.append((node, leaf))
        return True

    def unnamed(self) -> list[tuple[Node, Leaf]]:
        """Give the arrays that must be refused after all, once a round has seen every name."""
        waiting, self._on_trust = self._on_trust, []
        return [
            (node, leaf)
            for node, leaf in waiting
            if node.array and node.array.storage not in self._named
        ]


def shape_problem(node: Node, leaf: Leaf) -> str:
    assert node.array
    shape, derivation = node.array.shape, derivation_of(leaf)
    if derivation:
        found, remedy = f"{derivation.source!r} has the shape", "correct the Source"
    else:
        found, remedy = "the saved shape is", "build it as it was saved"
    text = f"{found} {leaf.shape}, and the target's is {shape}; {remedy}, or name it in keep="
    if not _fits_inside(leaf, node):
        return text
    if node.array.abstract and not is_companion(node):
        return f"{text}, or give it values and name it in grow="
    return f"{text}, or in grow= to fill its leading corner"


def _fits_inside(leaf: Leaf, node: Node) -> bool:
    assert node.array
    saved, own = leaf.shape, node.array.shape
    return len(saved) == len(own) and all(old <= new for old, new in zip(saved, own, strict=True))
