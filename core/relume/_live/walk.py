"""Turns live objects into a tree of nodes."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from msgspec import structs

from relume._contracts.reconstruction import Build, Stage
from relume._data.dtypes import name_of
from relume._data.errors import UnsupportedError
from relume._data.leaf import Array, Leaf, Role
from relume._data.packed import is_records
from relume._data.paths import Keys, join
from relume._data.record import Fields, Ranked
from relume._data.values import (
    COLLECTIONS,
    CONTAINERS,
    IMMUTABLE,
    MAPPINGS,
    MAX_DEPTH,
    SETS,
    entries,
    holds,
    is_atom,
    is_plain,
)
from relume._live.functions import watching_functions
from relume._live.limits import Sizes, too_deep
from relume._live.members import has_member_keys
from relume._live.ndarrays import NumpyArray, PackedArray
from relume._live.node import Node
from relume._live.objects import describe_by_target, describe_object
from relume._live.subclasses import (
    describe_container,
    has_public_attributes,
    was_saved_with_attributes,
)
from relume._plugins import registry
from relume._plugins.roles import Branch, Framework, Scope


class Walk:
    """Describes the objects of one save or restore, and remembers which frameworks claim a type.

    A branch stays closed until `open` is called. A lenient walk takes an object that nothing
    describes for a plain value, where any other refuses it. A foreign one is lenient, and is for
    what another tool's file held: it leaves whole the objects that only a target can remake.
    """

    def __init__(self, *, lenient: bool = False, foreign: bool = False) -> None:
        self._lenient, self._foreign = lenient or foreign, foreign
        self._claims: dict[type, list[Framework]] = {}
        self._capabilities = {spec.name: spec.capabilities for spec in registry.frameworks()}
        self._sizes = Sizes(checks_keys=not foreign)

    def root(
        self, value: object, keys: Keys = (), path: str = "", stage: Stage = Stage.MODEL
    ) -> Node:
        self._sizes.check(value, len(keys), path)
        return self._visit(value, keys, path, stage)

    def in_place_of(self, node: Node, value: object) -> Node:
        """Describe another value, in the place that a node has."""
        return self.root(value, node.keys, node.path, node.stage)

    def open(self, node: Node, scope: Scope) -> Node:
        """Give the node of a branch's content."""
        if node.content is None:
            assert node.branch
            if node.wrapping > MAX_DEPTH:
                raise too_deep(node.path)
            node.content = self.in_place_of(node, node.branch.content(scope))
            node.content.wrapping = node.wrapping + 1
            if node.branch.role:
                _pass_role_down(node.content, node.branch.role)
        return node.content

    def descend(self, node: Node) -> dict[Any, Node]:
        """Give the children of a container, which a plain list has only on request."""
        if node.children is None:
            node.children = {}
            optional = node.value.optional if type(node.value) is Fields else ()
            for key, child in entries(node.value):
                if type(key) is not str and not is_plain(key):
                    raise UnsupportedError(
                        f"{node.label} has a key of type {type(key).__name__}; use text or numbers"
                    )
                path = join(node.path, key)
                visit = self._visit_optional if key in optional else self._visit
                node.children[key] = visit(child, (*node.keys, key), path, node.stage)
        return node.children

    def require(self, array: Array, capability: str, label: str) -> None:
        """Refuse an array that needs what its framework does not declare."""
        declared = self._capabilities.get(array.framework)
        if declared is not None and capability not in declared:
            raise UnsupportedError(
                f"{label}: {array.framework!r} lacks the capability {capability!r}"
            )

    def ask_frameworks(self, value: object) -> Array | Branch | None:
        """Ask the frameworks that claim an object's type."""
        if (kind := type(value)) not in self._claims:
            self._claims[kind] = registry.claimants(kind)
        for framework in self._claims[kind]:
            if (described := framework.describe(value)) is not None:
                return described
        return None

    def _visit_optional(self, value: Any, keys: Keys, path: str, stage: Stage) -> Node:
        try:
            node = self.root(value, keys, path, stage)
        except UnsupportedError as error:
            node = Node(value, keys, path, stage, refusal=str(error))
        node.optional = True
        return node

    def _visit(self, value: Any, keys: Keys, path: str, stage: Stage) -> Node:
        if len(keys) > MAX_DEPTH:
            raise too_deep(path)
        node, kind = Node(value, keys, path, stage), type(value)
        if kind in IMMUTABLE or kind is Leaf or kind is Build:
            return node
        if kind is Ranked:
            node.children = {
                rank: self._visit(part, keys, path, stage) for rank, part in value.values.items()
            }
        elif kind in MAPPINGS and has_member_keys(value):
            node.branch = describe_container(value)
        elif kind in MAPPINGS or kind is Fields:
            self.descend(node)
        elif kind in CONTAINERS:
            if not is_plain(value) or (not self._lenient and holds(value, is_records)):
                self._take_apart(node)
        elif isinstance(described := self._describe(node), Array):
            self._take_array(node, described)
        elif described:
            if described.functions:
                described = watching_functions(described, value, self.ask_frameworks)
            node.branch = described
            # What is inside a later object must be ready when that object loads.
            node.stage = described.stage if stage is Stage.MODEL else stage
        else:
            self._take_apart(node)
        return node

    def _take_array(self, node: Node, array: Array) -> None:
        node.array, node.value = array, array.value
        if array.abstract:
            self.require(array, "abstract", node.label)
        if len(array.boxes) != 1 or array.boxes[0].shape != array.shape:
            self.require(array, "sharding", node.label)

    def _take_apart(self, node: Node) -> None:
        """Deal with a value that no framework describes."""
        value, kind = node.value, type(node.value)
        if isinstance(value, COLLECTIONS) and not has_public_attributes(value):
            self.descend(node)
        elif not (is_atom(value) or self._lenient):
            name = f"{kind.__module__}.{kind.__qualname__}"
            what = "a set of objects" if kind in SETS else f"a {name}"
            raise UnsupportedError(
                f"{node.label} is {what}, which relume cannot store. Give it state_dict and "
                f"load_state_dict, or wrap it in relume_pickle.Pickled{registry.faults()}"
            )

    def _describe(self, node: Node) -> Array | Branch | None:
        value = node.value
        if isinstance(value, (Array, Branch)):
            return value
        if isinstance(value, np.ndarray):
            if is_records(value) and not self._lenient:
                return PackedArray(value)
            is_numeric = name_of(value.dtype) and not hasattr(value, "mask")
            return NumpyArray(value) if is_numeric else None
        try:
            if (described := self.ask_frameworks(value)) is not None:
                return described
            if not isinstance(value, type):
                for describe_wrapper in self._wrapper_finders:
                    if (wrapper := describe_wrapper(value)) is not None:
                        return wrapper
        except UnsupportedError as error:
            raise node.blame(error) from error
        return describe_object(value) or (None if self._foreign else describe_by_target(value))

    @cached_property
    def _wrapper_finders(self) -> list[Callable[[object], Branch | None]]:
        specs = [spec for spec in registry.frameworks() if spec.wrappers]
        return [registry.implementation(spec).describe_wrapper for spec in specs]


def describe(value: object) -> Array | Branch | None:
    """Ask the frameworks about an object, for one that wraps another's arrays."""
    node = Walk(lenient=True).root(value)
    return node.array or node.branch


def as_saved(node: Node, saved: object) -> Node:
    """Describe a container that has no attributes yet as one that has, if it was saved so."""
    is_bare = not node.branch and type(node.value) is not Fields
    if was_saved_with_attributes(saved) and is_bare and isinstance(node.value, COLLECTIONS):
        return structs.replace(node, branch=describe_container(node.value), children=None)
    return node


def _pass_role_down(content: Node, role: Role) -> None:
    for part in content.walk():
        if part.array and part.array.role == "value":
            part.array.role = role
        elif part.branch and not part.branch.role:
            part.branch = replace(part.branch, role=role)
