"""Describes a live state for saving, without copying or changing any array."""

from __future__ import annotations

import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from relume._data.collector import collecting
from relume._data.digests import fingerprint, partial_fingerprint
from relume._data.dtypes import name_of
from relume._data.errors import ContractError, UnsupportedError, about, listing
from relume._data.items import Build
from relume._data.kinds import kind_of
from relume._data.paths import Keys, Patterns
from relume._data.record import Fields, Leaf, Ranked, Record, variant_name
from relume._data.values import IMMUTABLE, MAX_DEPTH, MAX_LEAVES, is_plain
from relume._live.walk import CONTENT, Node, Walk
from relume._plugins.roles import Array, Branch, Stage


@dataclass(eq=False)
class Snapshot:
    """One rank's state at one moment. `save` takes it in place of a state.

    Plain values are copied. Arrays are not: to save later, give each leaf in `record.stored` an
    `array` that holds a copy, with the same `boxes` and `distributed`.
    """

    record: Record
    partials: dict[str, list[int]] = field(default_factory=dict)
    """For each omitted leaf, the fingerprint of each of this rank's boxes."""
    _indivisible: set[int] = field(default_factory=set)
    _sampled: set[Leaf] = field(default_factory=set)
    _patterns: list[Patterns] = field(default_factory=list)
    _per_rank: list[Ranked] = field(default_factory=list)


def capture(
    state: object, *, trainable: Iterable[str] | None = None, omit: Iterable[str] = ()
) -> Snapshot:
    """Take the first step of a save: all that needs the live objects, apart from array data."""
    with collecting(False):
        return _Capture(Walk(), trainable).run(state, Patterns("omit", omit))


def foreign_record(tree: object, metadata: object = None) -> Record:
    """Describe a file that has no manifest, given as a state. An `Array` in it is read lazily."""
    record = _Capture(Walk(lenient=True), None).run(tree, Patterns("omit", ())).record
    return Record(record.tree, record.leaves, metadata or {}, foreign=True)


@dataclass
class _SaveScope:
    path: str
    _capture: _Capture
    restoring: bool = False
    trust: bool = False
    saved: Any = None

    def id_of(self, parameter: object, among: object = None) -> Keys | None:
        node = self._capture.identified.get(id(parameter))
        return node.keys if node else None

    def arrays(self) -> list[Array]:
        return [node.array for node in self._capture.identified.values() if node.array]

    def expect(self, value: object, message: str) -> None:
        self._capture.expected.append((value, about(self.path, message)))

    def warn(self, message: str) -> None:
        warnings.warn(about(self.path, message), stacklevel=2)


class _Capture:
    def __init__(self, walk: Walk, trainable: Iterable[str] | None) -> None:
        self._walk = walk
        self._trainable = None if trainable is None else Patterns("trainable", trainable)
        self._snapshot = Snapshot(Record(None, {}))
        self.identified: dict[int, Node] = {}
        self.expected: list[tuple[object, str]] = []
        self._owners: dict[Hashable, Leaf] = {}
        self._inside: set[int] = set()

    def run(self, state: object, omit: Patterns) -> Snapshot:
        root = self._walk.root(state)
        # Models go first, so that every parameter has its ID before an optimizer asks for it.
        self._open_models(root)
        self._snapshot.record.tree = self._convert(root, None, False)
        self._snapshot._patterns = [p for p in (omit, self._trainable) if p]
        if omit:
            self._omit(omit)
        met = {id(node.value) for node in root.walk()} if self.expected else set()
        for value, message in self.expected:
            if id(value) not in met:
                warnings.warn(message, stacklevel=4)
        # A branch may hold its scope, and the cycle would keep the state's arrays alive.
        self.identified.clear()
        return self._snapshot

    def _open(self, node: Node) -> Node:
        if id(node.value) in self._inside or len(self._inside) > MAX_DEPTH:
            raise UnsupportedError(f"{node.label} holds itself (a cycle), or is nested too deeply")
        self._inside.add(id(node.value))
        try:
            return self._walk.open(node, _SaveScope(node.path, self))
        except (ContractError, UnsupportedError) as error:
            raise node.blame(error) from error

    def _open_models(self, node: Node) -> None:
        if node.array:
            self.identified.setdefault(id(node.value), node)
        elif not node.branch:
            for child in (node.children or {}).values():
                self._open_models(child)
        elif node.stage is Stage.MODEL:
            self._open_models(self._open(node))
            self._inside.remove(id(node.value))

    def _convert(self, node: Node, rank: int | None, replaced: bool) -> Any:
        value = node.value
        if node.array:
            return self._leaf(node, node.array, rank, replaced)
        if node.branch:
            return self._branch(node, rank, replaced)
        if type(value) is Leaf:
            return self._saved_leaf(node, value, rank)
        if type(value) is Build:
            raise UnsupportedError(f"{node.label} is a Build; save the state that restore returned")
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

    def _branch(self, node: Node, rank: int | None, replaced: bool) -> Any:
        assert node.branch
        tree = self._convert(self._open(node), rank, replaced or node.branch.replaced)
        self._inside.remove(id(node.value))
        content = node.children[CONTENT] if node.children else node
        if type(content.value) is Fields and not tree.kind and not isinstance(node.value, Branch):
            tree.kind = kind_of(node.value)
        if node.branch.replaced and isinstance(tree, dict | list | tuple):
            self._snapshot._indivisible.add(id(tree))
        if node.branch.per_rank:
            tree = Ranked({0: tree}, 1, node.branch.per_rank)
            self._snapshot._per_rank.append(tree)
        return tree

    def _leaf(self, node: Node, array: Array, rank: int | None, replaced: bool) -> Leaf:
        if array.abstract:
            raise UnsupportedError(f"{node.label} has a shape but no values; materialise it first")
        if name_of(array.dtype) is None:
            raise UnsupportedError(
                f"{node.label} has the dtype {array.dtype}, which is not numeric"
            )
        trainable = array.trainable
        if self._trainable is not None:
            named = self._trainable.match(node.path) is not None
            if trainable is None and node.stage is Stage.MODEL and not replaced:
                trainable = named
        leaf = Leaf(
            node.keys, node.path, variant_name(node.path, rank), array.shape, array.dtype,
            array.role, trainable, array.framework, array.variant,
        )  # fmt: skip
        leaf.array = array
        if array.sampled and array.role in ("parameter", "slot"):
            self._snapshot._sampled.add(leaf)
        return self._add(leaf, array.storage)

    def _saved_leaf(self, node: Node, saved: Leaf, rank: int | None) -> Leaf:
        """Take a leaf of an open checkpoint, with all that is known of it."""
        name = variant_name(node.path, rank)
        leaf = replace(
            saved, keys=node.keys, path=node.path, name=name, tied_to=None, checksum=None
        )
        if leaf.array is None and not leaf.omitted:
            raise UnsupportedError(f"{node.label} is a Leaf with no data; use Checkpoint.record")
        if self._trainable is not None and leaf.trainable is None:
            leaf.trainable = self._trainable.match(node.path) is not None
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

    def _omit(self, omit: Patterns) -> None:
        record = self._snapshot.record
        covered = [(omit.match(leaf.path), leaf) for leaf in record.leaves.values()]
        frozen = {text for text, leaf in covered if leaf.trainable is False}
        if unknown := {text for text, leaf in covered if leaf.trainable is None} - frozen - {None}:
            raise ContractError(
                f"omit= leaves out only frozen parameters, and none under {listing(unknown)} is "
                "known to be frozen; say which leaves train with trainable="
            )
        omitted = {
            record.owner(leaf)
            for text, leaf in covered
            if text is not None and leaf.trainable is False
        } - {
            record.owner(leaf)
            for _, leaf in covered
            if leaf.trainable or leaf.role in ("buffer", "slot")
        }
        useful = {text for text, leaf in covered if record.owner(leaf) in omitted}
        if idle := {text for text, _ in covered} - useful - {None}:
            text = f"omit= leaves out nothing under {listing(idle)}: no parameter there is frozen"
            warnings.warn(text, stacklevel=5)
        for leaf in omitted:
            if leaf.array and not leaf.omitted:
                parts = [partial_fingerprint(leaf.array, box) for box in leaf.array.boxes]
                self._snapshot.partials[leaf.name] = parts
                leaf.fingerprint = fingerprint(parts)
        for leaf in record.leaves.values():
            leaf.fingerprint = record.owner(leaf).fingerprint


def _built_in(container: Any, children: dict[Any, Any]) -> Any:
    """Put children in the built-in container that this one is, or derives from."""
    if isinstance(container, Fields):
        fields = Fields(children)
        fields.kind = container.kind
        return fields
    if isinstance(container, defaultdict):
        return defaultdict(container.default_factory, children)
    if isinstance(container, deque):
        return deque(children.values(), container.maxlen)
    if isinstance(container, Counter | OrderedDict):
        return Counter(children) if isinstance(container, Counter) else OrderedDict(children)
    if isinstance(container, dict):
        return children
    return (tuple if isinstance(container, tuple) else list)(children.values())
