"""Describes a live state for saving, without copying or changing any array."""

import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from relume._contracts.reconstruction import Stage, refuse_to_save
from relume._contracts.trainable import Trainable
from relume._data.collector import collecting
from relume._data.dtypes import name_of
from relume._data.errors import ContractError, InexactWarning, UnsupportedError, about
from relume._data.kinds import kind_of
from relume._data.leaf import Array, Leaf
from relume._data.paths import Keys
from relume._data.patterns import Patterns
from relume._data.record import Fields, Ranked, Record, variant_name
from relume._data.values import IMMUTABLE, MAX_DEPTH, MAX_LEAVES, is_plain
from relume._live.node import Node
from relume._live.walk import Walk
from relume._plugins.roles import Branch
from relume._save.omit import omit_frozen
from relume._save.snapshot import Snapshot


def capture(
    state: object, *, trainable: Iterable[str] | None = None, omit: Iterable[str] = ()
) -> Snapshot:
    """Take the first step of a save: all that needs the live objects, apart from array data."""
    with collecting(False):
        return _Capture(Walk(), Trainable(trainable)).run(state, Patterns("omit", omit))


def foreign_record(tree: object, metadata: object = None) -> Record:
    """Describe a file that has no manifest, given as a state. An `Array` in it is read lazily."""
    record = _Capture(Walk(lenient=True), Trainable(None)).run(tree, Patterns("omit", ())).record
    return Record(record.tree, record.leaves, metadata or {}, foreign=True)


@dataclass
class _SaveScope:
    """The `Scope` of one branch. It shares the two collections of its capture."""

    path: str
    _identified: dict[int, Node]
    _expected: list[tuple[object, str]]
    restoring: bool = False
    trust: bool = False
    saved: Any = None

    def id_of(self, parameter: object, among: object = None) -> Keys | None:
        node = self._identified.get(id(parameter))
        return node.keys if node else None

    def arrays(self) -> list[Array]:
        return [node.array for node in self._identified.values() if node.array]

    def expect(self, value: object, message: str) -> None:
        self._expected.append((value, about(self.path, message)))

    def warn(self, message: str) -> None:
        warnings.warn(about(self.path, message), InexactWarning, stacklevel=2)


class _Capture:
    """One pass over a state, which fills one snapshot.

    Two arguments go down the tree. `rank` is set under a later rank's part of a saved per-rank
    value. `replaced` is set inside an object that loads whatever was saved, whose arrays belong to
    no model.
    """

    def __init__(self, walk: Walk, trainable: Trainable) -> None:
        self._walk, self._trainable = walk, trainable
        self._snapshot = Snapshot(Record(None, {}))
        self._identified: dict[int, Node] = {}
        """The first name of each array in the models, by the ID of its native object."""
        self._expected: list[tuple[object, str]] = []
        """The objects that a branch wants in the state too, and the warning if one is not."""
        self._owners: dict[Hashable, Leaf] = {}
        """The first leaf of each storage, to which the later ones are tied."""
        self._inside: set[int] = set()
        """The IDs of the branches that lead to the present node."""

    def run(self, state: object, omit: Patterns) -> Snapshot:
        root, snapshot = self._walk.root(state), self._snapshot
        # Models go first, so that every parameter has its ID before an optimizer asks for it.
        self._open_models(root)
        snapshot.record.tree = self._convert(root, rank=None, replaced=False)
        snapshot._patterns = [omit, self._trainable.patterns]
        if omit:
            omit_frozen(snapshot, omit)
        met = {id(node.value) for node in root.walk()} if self._expected else set()
        for value, message in self._expected:
            if id(value) not in met:
                warnings.warn(message, InexactWarning, stacklevel=4)
        # A branch may hold its scope, and the cycle would keep the state's arrays alive.
        self._identified.clear()
        return snapshot

    @contextmanager
    def _opened(self, node: Node) -> Iterator[Node]:
        if id(node.value) in self._inside or len(self._inside) > MAX_DEPTH:
            raise UnsupportedError(f"{node.label} holds itself (a cycle), or is nested too deeply")
        self._inside.add(id(node.value))
        try:
            content = self._walk.open(node, _SaveScope(node.path, self._identified, self._expected))
        except (ContractError, UnsupportedError) as error:
            raise node.blame(error) from error
        yield content
        self._inside.remove(id(node.value))

    def _open_models(self, node: Node) -> None:
        if node.array:
            self._identified.setdefault(id(node.value), node)
        elif not node.branch:
            for child in (node.children or {}).values():
                self._open_models(child)
        elif node.stage is Stage.MODEL:
            with self._opened(node) as content:
                self._open_models(content)

    def _convert(self, node: Node, rank: int | None, replaced: bool) -> Any:
        value = node.value
        if node.array:
            return self._leaf(node, node.array, rank, replaced)
        if node.branch:
            return self._branch(node, node.branch, rank, replaced)
        if type(value) is Leaf:
            return self._saved_leaf(node, value, rank)
        if node.is_build:
            refuse_to_save(node.label)
        if node.children is None:
            return value if type(value) in IMMUTABLE or not is_plain(value) else deepcopy(value)
        if type(value) is Ranked:
            first = min(node.children)
            values = {
                own: self._convert(child, rank if own == first else own, replaced)
                for own, child in node.children.items()
            }
            return Ranked(values, value.size, value.resize)
        children = {k: self._convert(child, rank, replaced) for k, child in node.children.items()}
        return _built_in(value, children)

    def _branch(self, node: Node, branch: Branch, rank: int | None, replaced: bool) -> Any:
        with self._opened(node) as content:
            tree = self._convert(content, rank, replaced or branch.replaced)
        if type(content.value) is Fields and not tree.kind and not isinstance(node.value, Branch):
            tree.kind = kind_of(node.value)
        if branch.replaced and isinstance(tree, dict | list | tuple):
            self._snapshot._indivisible.add(id(tree))
        if branch.per_rank:
            tree = Ranked({0: tree}, 1, branch.per_rank)
            self._snapshot._per_rank.append(tree)
        return tree

    def _leaf(self, node: Node, array: Array, rank: int | None, replaced: bool) -> Leaf:
        if array.abstract:
            raise UnsupportedError(f"{node.label} has a shape but no values; materialise it first")
        if name_of(array.dtype) is None:
            raise UnsupportedError(
                f"{node.label} has the dtype {array.dtype}, which is not numeric"
            )
        in_model = node.stage is Stage.MODEL and not replaced
        leaf = Leaf(
            keys=node.keys,
            path=node.path,
            name=variant_name(node.path, rank),
            shape=array.shape,
            dtype=array.dtype,
            role=array.role,
            trainable=self._trainable.of(node.path, array.trainable, in_model=in_model),
            framework=array.framework,
            variant=array.variant,
            array=array,
        )
        return self._add(leaf, array.storage)

    def _saved_leaf(self, node: Node, saved: Leaf, rank: int | None) -> Leaf:
        """Take a leaf of an open checkpoint, with all that is known of it."""
        if saved.array is None and not saved.omitted:
            raise UnsupportedError(f"{node.label} is a Leaf with no data; use Checkpoint.record")
        leaf = replace(
            saved,
            keys=node.keys,
            path=node.path,
            name=variant_name(node.path, rank),
            trainable=self._trainable.of(node.path, saved.trainable),
            tied_to=None,
            checksum=None,
        )
        return self._add(leaf, leaf.array.storage if leaf.array else None)

    def _add(self, leaf: Leaf, storage: Hashable | None) -> Leaf:
        leaves = self._snapshot.record.leaves
        if len(leaves) >= MAX_LEAVES:
            raise UnsupportedError(
                f"the state has over {MAX_LEAVES:,} arrays; stack the small ones"
            )
        if leaves.setdefault(leaf.name, leaf) is not leaf:
            raise UnsupportedError(f"two arrays share the path {leaf.path}; change one's key")
        if storage is not None and (owner := self._owners.setdefault(storage, leaf)) is not leaf:
            leaf.tied_to = owner.name
        return leaf


def _built_in(container: Any, children: dict[Any, Any]) -> Any:
    """Put children in the built-in container that this one is, or derives from."""
    if isinstance(container, Fields):
        fields = Fields(children)
        fields.kind, fields.optional = container.kind, container.optional
        return fields
    if isinstance(container, defaultdict):
        return defaultdict(container.default_factory, children)
    if isinstance(container, Counter):
        return Counter(children)
    if isinstance(container, OrderedDict):
        return OrderedDict(children)
    if isinstance(container, dict):
        return children
    if isinstance(container, deque):
        return deque(children.values(), container.maxlen)
    if isinstance(container, tuple):
        return tuple(children.values())
    return list(children.values())
