"""Describes a live state for saving, without copying or changing any array."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from relume._contracts.reconstruction import Stage, refuse_to_save
from relume._contracts.trainable import Trainable
from relume._data.collector import collecting
from relume._data.copies import make_readable
from relume._data.dtypes import name_of
from relume._data.errors import ContractError, Error, UnsupportedError, about, listing
from relume._data.kinds import kind_of
from relume._data.leaf import Array, Leaf
from relume._data.packed import is_packed, needs_packing
from relume._data.paths import Keys
from relume._data.patterns import Patterns
from relume._data.record import Fields, Ranked, Record, variant_name
from relume._data.values import IMMUTABLE, MAX_DEPTH, MAX_LEAVES, built_in, holds, is_plain
from relume._data.warn import warn
from relume._formats.codec import is_storable_shape
from relume._live.held import note_parameters
from relume._live.ndarrays import PackedArray
from relume._live.node import Node
from relume._live.subclasses import attributes_left_out
from relume._live.walk import Walk
from relume._plugins.roles import Branch
from relume._save.omit import omit_frozen
from relume._save.snapshot import Snapshot


def capture(
    state: object, *, trainable: Iterable[str] | None = None, omit: Iterable[str] = ()
) -> Snapshot:
    """Give a `Snapshot` of a state, which `relume.save` takes in place of the state.

    It is the first step of a save: all that needs the live objects, apart from array data. The
    options are those of `relume.save`. The state may be or hold a `Snapshot`, which then stands for
    what it was captured from.
    """
    with collecting(False):
        return _Capture(Walk(), Trainable(trainable)).run(state, Patterns("omit", omit))


def open_models(state: object) -> Node:
    """Describe a state as far as its models' arrays. It warns of nothing, and opens no more."""
    walk = Walk(lenient=True)
    with collecting(False):
        root = walk.root(state)
        _Capture(walk, Trainable(None), scope=_QuietScope).open_models(root)
    return root


def foreign_record(tree: object, metadata: object = None) -> Record:
    """Describe a file that has no manifest, given as a state. An `Array` in it is read lazily."""
    lenient = _Capture(Walk(foreign=True), Trainable(None), packs=False)
    record = lenient.run(tree, Patterns("omit", ())).record
    return Record(record.tree, record.leaves, metadata or {}, foreign=True)


def unpacked(snapshot: Snapshot) -> Snapshot:
    """Give a snapshot in which records and bytes are values, as a format's own tools show them."""
    if not any(is_packed(leaf.variant) for leaf in snapshot.record.leaves.values()):
        return snapshot
    return _Capture(Walk(), Trainable(None), packs=False).run(snapshot, Patterns("omit", ()))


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

    def kept(self) -> list[object]:
        return []

    def expect(self, value: object, message: str) -> None:
        self._expected.append((value, about(self.path, message)))

    def warn(self, message: str) -> None:
        warn(about(self.path, message))


class _QuietScope(_SaveScope):
    """For a look at a state that no save follows."""

    def warn(self, message: str) -> None:
        pass


class _Capture:
    """One pass over a state, which fills one snapshot.

    Two arguments go down the tree. `rank` is set under a later rank's part of a saved per-rank
    value. `replaced` is set inside an object that loads whatever was saved, whose arrays belong to
    no model.
    """

    def __init__(
        self,
        walk: Walk,
        trainable: Trainable,
        *,
        packs: bool = True,
        scope: type[_SaveScope] = _SaveScope,
    ) -> None:
        self._walk, self._trainable, self._packs, self._scope = walk, trainable, packs, scope
        self._snapshot = Snapshot(Record(None, {}))
        self._identified: dict[int, Node] = {}
        """The first name of each array in the models, by the ID of its native object."""
        self._expected: list[tuple[object, str]] = []
        """The objects that a branch wants in the state too, and the warning if one is not."""
        self._owners: dict[Hashable, Leaf] = {}
        """The first leaf of each storage, to which the later ones are tied."""
        self._inside: set[int] = set()
        """The IDs of the branches that lead to the present node."""
        self._earlier: Snapshot | None = None
        """The snapshot in the state that the present node is a part of."""

    def run(self, state: object, omit: Patterns) -> Snapshot:
        root, snapshot = self._walk.root(state), self._snapshot
        # Models go first, so that every parameter has its ID before an optimizer asks for it.
        self.open_models(root)
        snapshot.record.tree = self._convert(root, rank=None, replaced=False)
        snapshot._patterns += [omit, self._trainable.patterns]
        make_readable(leaf.array for leaf in snapshot.record.leaves.values() if leaf.array)
        if omit:
            omit_frozen(snapshot, omit)
        met = {id(node.value) for node in root.walk()} if self._expected else set()
        for value, message in self._expected:
            if id(value) not in met:
                warn(message)
        # A branch may hold its scope, and the cycle would keep the state's arrays alive.
        self._identified.clear()
        return snapshot

    @contextmanager
    def _opened(self, node: Node) -> Iterator[Node]:
        if id(node.value) in self._inside or len(self._inside) > MAX_DEPTH:
            raise UnsupportedError(f"{node.label} holds itself (a cycle), or is nested too deeply")
        self._inside.add(id(node.value))
        try:
            yield self._open(node)
        finally:
            self._inside.remove(id(node.value))

    def _open(self, node: Node) -> Node:
        try:
            return self._walk.open(node, self._scope(node.path, self._identified, self._expected))
        except (ContractError, UnsupportedError) as error:
            raise node.blame(error) from error

    @contextmanager
    def _attempting(self, part: Node) -> Iterator[None]:
        """If an optional part cannot be stored, note why, and forget all that it has added."""
        snapshot = self._snapshot
        mappings: list[dict[Any, Any]] = [snapshot.record.leaves, self._owners, self._identified]
        sizes, per_rank = [len(mapping) for mapping in mappings], len(snapshot._per_rank)
        try:
            yield
        except (Warning, MemoryError):
            raise
        except Exception as error:
            part.refusal = str(error) if isinstance(error, Error) else f"it raised {error!a}"
            for mapping, size in zip(mappings, sizes, strict=True):
                while len(mapping) > size:
                    mapping.popitem()
            del snapshot._per_rank[per_rank:]

    def open_models(self, node: Node) -> None:
        if node.array:
            self._identified.setdefault(id(node.value), node)
        elif not node.branch:
            for child in (node.children or {}).values():
                if not child.optional:
                    self.open_models(child)
                    continue
                with self._attempting(child):
                    self.open_models(child)
        elif node.stage is Stage.MODEL and not isinstance(node.value, Snapshot):
            with self._opened(node) as content:
                self.open_models(content)

    def _convert(self, node: Node, rank: int | None, replaced: bool) -> Any:
        value = node.value
        if node.array:
            return self._leaf(node, node.array, rank, replaced)
        if isinstance(value, Snapshot):
            return self._snapshot_in_state(node, value, rank)
        if node.branch:
            return self._branch(node, node.branch, rank, replaced)
        if type(value) is Leaf:
            return self._saved_leaf(node, value, rank)
        if node.is_build:
            refuse_to_save(node.label)
        if node.children is None and self._packs and holds(value, needs_packing):
            if needs_packing(value):
                return self._leaf(node, PackedArray(value), rank, replaced=True)
            self._walk.descend(node)
        if node.children is None:
            tree = value if type(value) in IMMUTABLE or not is_plain(value) else deepcopy(value)
        else:
            tree = self._container(node, node.children, rank, replaced)
        if self._earlier:
            if id(value) in self._earlier._indivisible:
                self._snapshot._indivisible.add(id(tree))
            if type(value) is Ranked and value in self._earlier._per_rank:
                self._snapshot._per_rank.append(tree)
        return tree

    def _container(
        self, node: Node, parts: dict[Any, Node], rank: int | None, replaced: bool
    ) -> Any:
        value = node.value
        if type(value) is Ranked:
            first = min(parts)
            values = {
                own: self._convert(child, rank if own == first else own, replaced)
                for own, child in parts.items()
            }
            return Ranked(values, value.size, value.resize)
        if not isinstance(value, Fields):
            _warn_of_attributes(node)
            return built_in(value, {k: self._convert(p, rank, replaced) for k, p in parts.items()})
        fields = Fields()
        fields.kind, fields.optional, fields.notes = value.kind, value.optional, value.notes
        for key, part in parts.items():
            if not part.optional:
                fields[key] = self._convert(part, rank, replaced)
            # A reference back to a holder is no state: the target has its own.
            elif id(part.value) not in self._inside:
                if not part.refusal:
                    with self._attempting(part):
                        fields[key] = self._convert(part, rank, replaced)
                if part.refusal:
                    warn(f"{part.label} is left out, so it will not be restored: {part.refusal}")
        return fields

    def _snapshot_in_state(self, node: Node, earlier: Snapshot, rank: int | None) -> Any:
        self._snapshot._patterns += earlier._patterns
        self._earlier = earlier
        try:
            return self._convert(self._walk.in_place_of(node, earlier.record.tree), rank, False)
        finally:
            self._earlier = None

    def _branch(self, node: Node, branch: Branch, rank: int | None, replaced: bool) -> Any:
        with self._opened(node) as content:
            note_parameters(node)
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
        if not is_storable_shape(array.shape):
            raise UnsupportedError(f"{node.label} has too many axes, or too long ones; reshape it")
        if array.framework == "numpy" and isinstance(node.value, np.ndarray):
            _warn_of_attributes(node)
        by_framework = (node.parameter or array).trainable
        in_model = node.stage is Stage.MODEL and not replaced
        leaf = Leaf(
            keys=node.keys,
            path=node.path,
            name=variant_name(node.path, rank),
            shape=array.shape,
            dtype=array.dtype,
            role=array.role,
            trainable=self._trainable.of(node.path, by_framework, in_model=in_model),
            framework=array.framework,
            variant=array.variant,
            notes=array.notes,
            array=array,
        )
        if not in_model:
            self._snapshot._outside_models.add(leaf)
        return self._add(leaf, array.storage)

    def _saved_leaf(self, node: Node, saved: Leaf, rank: int | None) -> Any:
        """Take a leaf of an open checkpoint or of a snapshot, with all that is known of it."""
        owner = self._earlier.record.owner(saved) if self._earlier else saved
        if is_packed(saved.variant) and not self._packs and not saved.omitted:
            return saved.unpack(np.array(owner.read()))
        if saved.array is None and not saved.omitted:
            raise UnsupportedError(f"{node.label} is a Leaf with no data; use Checkpoint.record")
        in_model = not self._earlier or saved not in self._earlier._outside_models
        leaf = replace(
            saved,
            keys=node.keys,
            path=node.path,
            name=variant_name(node.path, rank),
            trainable=self._trainable.of(node.path, saved.trainable, in_model=in_model),
            tied_to=None,
            checksum=None,
            array=owner.array,
        )
        if not in_model:
            self._snapshot._outside_models.add(leaf)
        if self._earlier:
            # Its arrays may be copies by now, which know nothing of ties.
            self._add(leaf, owner)
            if leaf.tied_to is None and owner.name in self._earlier.partials:
                self._snapshot.partials[leaf.name] = self._earlier.partials[owner.name]
            return leaf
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


def _warn_of_attributes(node: Node) -> None:
    if names := attributes_left_out(node.value):
        warn(
            f"{node.label}: the attributes {listing(names)} of a {type(node.value).__name__} are "
            "left out; if they are state, hold them elsewhere"
        )
