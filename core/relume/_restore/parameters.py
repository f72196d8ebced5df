"""Parameter IDs: how an optimizer finds, in a checkpoint, the state of a live parameter."""

from collections.abc import Hashable
from functools import cached_property

from relume._data.errors import ContractError
from relume._data.leaf import Array, Leaf
from relume._data.paths import Keys
from relume._data.record import Record, dig
from relume._formats.saved_tree import ABSENT
from relume._live.node import Node


class Parameters:
    """The arrays of the models matched so far, and the saved leaves that each is known by.

    Most restores have no optimizer, so the index is made only when one asks.
    """

    def __init__(self, record: Record) -> None:
        self._record = record
        self._unindexed: list[tuple[Node, Leaf | None, Leaf | None]] = []
        self._names: dict[int, list[tuple[Node, list[Leaf]]]] = {}
        """By the ID of a native object: each node that holds it, and that node's leaves."""
        self._storages: dict[Leaf, dict[Leaf, Hashable]] = {}
        """For the owner of saved data: each of its names, and the live storage that it fills."""

    def add(self, node: Node, source: Leaf | None, namesake: Leaf | None) -> None:
        """Note an array, the leaf that it is read from, and the one saved under its own path."""
        self._unindexed.append((node, source, namesake))

    def clear(self) -> None:
        self._unindexed.clear()
        self._names.clear()

    def arrays(self) -> list[Array]:
        self._index()
        first_nodes = (names[0][0] for names in self._names.values())
        return [node.array for node in first_nodes if node.array]

    def id_of(self, parameter: object, among: object) -> Keys | None:
        self._index()
        names = self._names.get(id(parameter))
        if not names:
            return None
        for node, leaves in names:
            for leaf in leaves:
                owner = self._record.owner(leaf)
                self._require_tied_as_saved(node, owner)
                for known in (leaf, owner, *self._tied.get(owner, ())):
                    if dig(among, known.keys, ABSENT) is not ABSENT:
                        return known.keys
        return names[0][0].keys

    def _require_tied_as_saved(self, node: Node, owner: Leaf) -> None:
        """One saved state cannot serve two parameters."""
        storages = self._storages.get(owner, {})
        if len(set(storages.values())) > 1:
            paths = " and ".join(leaf.path for leaf in storages)
            raise ContractError(
                f"{paths} were tied when saved, and {node.label} is not tied now; tie them "
                "again, or restore without the optimizer"
            )

    def _index(self) -> None:
        for node, source, namesake in self._unindexed:
            assert node.array
            array, leaves = node.array, [leaf for leaf in (source, namesake) if leaf]
            self._names.setdefault(id(array.value), []).append((node, leaves))
            if source and array.role == "parameter":
                storage = id(array.value) if array.storage is None else array.storage
                owner = self._record.owner(source)
                self._storages.setdefault(owner, {}).setdefault(source, storage)
        self._unindexed.clear()

    @cached_property
    def _tied(self) -> dict[Leaf, list[Leaf]]:
        tied: dict[Leaf, list[Leaf]] = {}
        for leaf in self._record.leaves.values():
            if leaf.tied_to is not None:
                tied.setdefault(self._record.owner(leaf), []).append(leaf)
        return tied
