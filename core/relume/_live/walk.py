"""Turns live objects into a tree of nodes, which saving and restoring both work on."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from relume._data.dtypes import name_of
from relume._data.errors import Error, UnsupportedError
from relume._data.items import Build
from relume._data.paths import Keys, join
from relume._data.record import Fields, Leaf, Ranked
from relume._data.values import (
    CONTAINERS,
    IMMUTABLE,
    MAPPINGS,
    MAX_DEPTH,
    MAX_LEAVES,
    MAX_VALUES,
    SETS,
    entries,
    is_atom,
    is_plain,
    refill,
)
from relume._live.ndarrays import NumpyArray
from relume._live.objects import describe_object
from relume._plugins import registry
from relume._plugins.roles import Array, Branch, Framework, Scope, Stage

_COLLECTIONS = tuple(CONTAINERS)
_VALUES_PER_OBJECT = MAX_VALUES // MAX_LEAVES // 2
_SHOWN = 80
CONTENT = object()
"""The key of a branch's only child, which shares the branch's path."""


class Node:
    """One place in a state: an array, a branch, a container with children, or else a value."""

    __slots__ = (
        "array",
        "branch",
        "children",
        "due",
        "fresh",
        "keys",
        "path",
        "rebuild",
        "stage",
        "value",
        "wrapping",
    )

    def __init__(self, value: Any, keys: Keys, path: str, stage: Stage) -> None:
        self.value, self.keys, self.path, self.stage = value, keys, path, stage
        self.array: Array | None = None
        self.branch: Branch | None = None
        self.children: dict[Any, Node] | None = None
        self.rebuild: Callable[[dict[Any, Any]], object] | None = None
        self.wrapping = 0
        """How many branches lead here without adding a key."""
        self.due = False
        """In a restore: true until `rebuild` has run, for a node that needs it whatever changes."""
        self.fresh = False
        """In a restore: true until the parent has taken this node's new value."""

    @property
    def label(self) -> str:
        return self.path or "the root"

    def blame(self, error: Error) -> Error:
        """Give an error like this one that starts with the node's path."""
        opening = re.escape(self.path[:_SHOWN])
        opening += "(/|:| is | has | holds )" if len(self.path) < _SHOWN else ""
        named = not self.path or re.match(opening, str(error))
        return type(error)(str(error) if named else f"{self.path}: {error}")

    def walk(self) -> Iterator[Node]:
        yield self
        for child in (self.children or {}).values():
            yield from child.walk()


class Walk:
    """Describes objects through the frameworks. A branch stays closed until `open` is called."""

    def __init__(self, *, lenient: bool = False) -> None:
        self._lenient = lenient
        self._claims: dict[type, list[Framework]] = {}
        self._capabilities = {spec.name: spec.capabilities for spec in registry.frameworks()}
        self._sizes: dict[int, tuple[int, object]] = {}

    def root(
        self, value: object, keys: Keys = (), path: str = "", stage: Stage = Stage.MODEL
    ) -> Node:
        if self._measure(value, len(keys), path) > MAX_VALUES:
            raise UnsupportedError(
                f"{path or 'the tree'} is past the limit of {MAX_LEAVES:,} arrays or "
                f"{MAX_VALUES:,} plain values; stack them into larger arrays"
            )
        return self._visit(value, keys, path, stage)

    def open(self, node: Node, scope: Scope) -> Node:
        """Give the node of a branch's content."""
        if node.children is None:
            assert node.branch
            if node.wrapping > MAX_DEPTH:
                raise _too_deep(node.path)
            content = self.root(node.branch.content(scope), node.keys, node.path, node.stage)
            node.children, content.wrapping = {CONTENT: content}, node.wrapping + 1
            for part in content.walk() if (role := node.branch.role) else ():
                if part.array and part.array.role == "value":
                    part.array.role = role or "value"
                elif part.branch and not part.branch.role:
                    part.branch = replace(part.branch, role=role)
        return node.children[CONTENT]

    def require(self, node: Node, capability: str) -> None:
        """Refuse an array that needs what its framework does not declare."""
        name = node.array.framework if node.array else ""
        if capability not in self._capabilities.get(name, (capability,)):
            raise UnsupportedError(f"{node.label}: {name!r} lacks the capability {capability!r}")

    def _measure(self, value: Any, depth: int, path: str) -> int:
        """Count values without visiting a shared container twice, so that refusing is quick."""
        if depth > MAX_DEPTH:
            raise _too_deep(path)
        if not isinstance(value, _COLLECTIONS):
            return 1
        if id(value) not in self._sizes:
            parts = [*value, *value.values()] if isinstance(value, dict) else value
            others = [part for part in parts if type(part) not in IMMUTABLE]
            nested = [part for part in others if isinstance(part, _COLLECTIONS)]
            size = len(parts) + (len(others) - len(nested)) * _VALUES_PER_OBJECT
            size += sum(self._measure(part, depth + 1, path) for part in nested)
            self._sizes[id(value)] = size, value
        return self._sizes[id(value)][0]

    def _visit(self, value: Any, keys: Keys, path: str, stage: Stage) -> Node:
        if len(keys) > MAX_DEPTH:
            raise _too_deep(path)
        node, kind = Node(value, keys, path, stage), type(value)
        if kind in IMMUTABLE or kind is Build or kind is Leaf:
            return node
        if kind is Ranked:
            node.children = {r: self._visit(v, keys, path, stage) for r, v in value.values.items()}
            return node
        if kind in CONTAINERS or kind is Fields:
            if kind not in MAPPINGS and kind is not Fields and is_plain(value):
                return node
        elif isinstance(described := self._describe(value, node), Array):
            node.array, node.value = described, described.value
            if described.abstract:
                self.require(node, "abstract")
            if len(described.boxes) != 1 or described.boxes[0].shape != described.shape:
                self.require(node, "sharding")
            return node
        elif described:
            node.branch = described
            # What is inside a later object must be ready when that object loads.
            node.stage = stage or described.stage
            return node
        if isinstance(value, dict | list | tuple | deque) and not _has_attributes(value):
            self.descend(node)
        elif not (is_atom(value) or self._lenient):
            what = (
                "a set of objects" if kind in SETS else f"a {kind.__module__}.{kind.__qualname__}"
            )
            raise UnsupportedError(
                f"{node.label} is {what}, which relume cannot store. Give it state_dict and "
                f"load_state_dict, or wrap it in relume_pickle.Pickled{registry.faults()}"
            )
        return node

    def descend(self, node: Node) -> dict[Any, Node]:
        """Give the children of a container, which a plain one has only on request."""
        if node.children is None:
            node.children, node.rebuild = {}, partial(refill, node.value)
            for key, child in entries(node.value):
                if type(key) is not str and not is_plain(key):
                    raise UnsupportedError(
                        f"{node.label} has a key of type {type(key).__name__}; use text or numbers"
                    )
                path = join(node.path, key)
                node.children[key] = self._visit(child, (*node.keys, key), path, node.stage)
        return node.children

    def _describe(self, value: Any, node: Node) -> Array | Branch | None:
        if isinstance(value, (Array, Branch)):
            return value
        if isinstance(value, np.ndarray):
            numeric = name_of(value.dtype) and not hasattr(value, "mask")
            return NumpyArray(value) if numeric else None
        try:
            for framework in self._claimants(type(value)):
                if (described := framework.describe(value)) is not None:
                    return described
        except UnsupportedError as error:
            raise node.blame(error) from error
        return describe_object(value)

    def _claimants(self, kind: type) -> list[Framework]:
        if kind not in self._claims:
            modules = [str(base.__module__).partition(".")[0] for base in kind.__mro__]
            specs = registry.frameworks()
            claims = dict.fromkeys(
                spec for name in modules for spec in specs if name in spec.modules
            )
            self._claims[kind] = [registry.implementation(spec) for spec in claims]
        return self._claims[kind]


def describe(value: object) -> Array | Branch | None:
    """Ask the frameworks about an object, for one that wraps another's arrays."""
    node = Walk(lenient=True).root(value)
    return node.array or node.branch


def _has_attributes(container: Any) -> bool:
    """Say whether a subclass of a container has public state beside its items."""
    items = container if isinstance(container, dict) else ()
    names = getattr(container, "__dict__", {}) if type(container) not in CONTAINERS else {}
    return type(container) is not Fields and any(
        name not in items and not str(name).startswith("_") for name in names
    )


def _too_deep(path: str) -> UnsupportedError:
    return UnsupportedError(
        f"{path[:_SHOWN] or 'the tree'} holds itself (a cycle), or is nested over {MAX_DEPTH} deep"
    )
