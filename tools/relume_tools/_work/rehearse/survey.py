"""A survey: what live objects hold at one moment, whether or not a save would see it.

It keeps digests and no reference, so the objects may change or go afterwards.
"""

from __future__ import annotations

import heapq
import itertools
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from relume_tools._work.rehearse.contents import Contents, Label, Reference, contents_of
from relume_tools._work.rehearse.values import Value

Path = tuple[Label, ...]
_T = TypeVar("_T")


@dataclass(eq=False, slots=True)
class Node:
    """One object in a survey. Nodes share children and form cycles, as the objects do."""

    path: Path = ()
    """The first way by which the survey came to it."""
    classes: tuple[str, ...] = ()
    """The names of its class and of the bases."""
    value: Value | None = None
    children: dict[Label, Node] = field(default_factory=dict)

    def value_at(self, path: Path) -> Value | None:
        node = self
        for label in path:
            if label not in node.children:
                return None
            node = node.children[label]
        return node.value


def survey(*groups: Mapping[Label, object]) -> Node:
    """Survey named objects. What several reach gets its path from the earliest group."""
    surveyor = _Surveyor()
    # Looking is no use of the objects, so what they say about it is not for the user.
    with warnings.catch_warnings(action="ignore"):
        for group in groups:
            surveyor.add(group)
    return surveyor.root


class _BestPathFirst(Generic[_T]):
    """A queue that gives names before positions, and then the shortest path.

    So a parameter is met as `model.head.weight`, and not as `optimizer.param_groups[0].params[7]`.
    """

    def __init__(self) -> None:
        self._heap: list[tuple[int, int, int, _T]] = []
        self._turns = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._heap)

    def push(self, path: Path, entry: _T) -> None:
        positions = sum(label.name.startswith("[") for label in path)
        heapq.heappush(self._heap, (positions, len(path), next(self._turns), entry))

    def pop(self) -> _T:
        return heapq.heappop(self._heap)[-1]


class _Surveyor:
    """Builds one survey, in which each object is opened once."""

    def __init__(self) -> None:
        self.root = Node()
        # Holding each object keeps its ID from passing to another.
        self._seen: dict[int, tuple[object, Node]] = {}
        self._unopened = _BestPathFirst[tuple[Node, Contents]]()
        self._unnamed: deque[tuple[Node, Reference, object]] = deque()

    def add(self, group: Mapping[Label, object]) -> None:
        for label, value in group.items():
            self._attach(self.root, label, value)
        while self._unopened or self._unnamed:
            if self._unopened:
                self._open(*self._unopened.pop())
            else:
                parent, key, value = self._unnamed.popleft()
                self._attach(parent, self._label_of(key), value)

    def _open(self, node: Node, contents: Contents) -> None:
        for label, part in contents.parts:
            if isinstance(label, Reference):
                # A key such as a parameter is named by its own path, which may not be known yet.
                self._unnamed.append((node, label, part))
            else:
                self._attach(node, label, part)

    def _label_of(self, key: Reference) -> Label:
        if key.identity in self._seen:
            return Label("item", f"[{spell(self._seen[key.identity][1].path)}]")
        return key.otherwise

    def _attach(self, parent: Node, label: Label, value: object) -> None:
        if id(value) in self._seen:
            parent.children[label] = self._seen[id(value)][1]
            return
        try:
            contents = contents_of(value)
        except Exception as error:
            # Such as an array that was donated. It is equal only to another in the same plight.
            contents = Contents(Value(type(error).__name__, "unreadable"))
        node = parent.children[label] = Node((*parent.path, label), value=contents.value)
        if not contents.is_plain:
            node.classes = tuple(base.__name__ for base in type(value).__mro__)
            self._seen[id(value)] = value, node
            self._unopened.push(node.path, (node, contents))


def is_register(label: Label) -> bool:
    """Say whether a label is one of the dicts in which a module keeps what reads as attributes."""
    return label.name in ("_modules", "_parameters", "_buffers")


def spell(path: Path) -> str:
    """Write a path as one would in Python, such as `optimizer.param_groups[0].lr`."""
    names = [label.name for label in path if label.name and not is_register(label)]
    return "".join(name if name.startswith("[") else f".{name}" for name in names).lstrip(".")


def differences(a: Node, b: Node) -> Iterator[Path]:
    """Give the paths at which two surveys have other values, or only one has a value.

    Which objects are shared makes no difference, and a pair of objects is compared only once.
    """
    absent = Node()
    compared = set()
    pairs = _BestPathFirst[tuple[Path, Node, Node]]()

    def push(path: Path, first: Node, second: Node) -> None:
        label = path[-1]
        ours, theirs = first.children.get(label, absent), second.children.get(label, absent)
        pairs.push(path, (path, ours, theirs))

    for root in a.children | b.children:
        push((root,), a, b)
        while pairs:
            path, first, second = pairs.pop()
            if (first, second) in compared:
                continue
            compared.add((first, second))
            if first.value != second.value:
                yield path
            for label in first.children | second.children:
                push((*path, label), first, second)


def nodes(root: Node) -> Iterator[Node]:
    """Give each node once, parents first, along the paths that name them."""
    waiting = deque([root])
    while waiting:
        node = waiting.popleft()
        yield node
        for label, child in node.children.items():
            if child.path == (*node.path, label):
                waiting.append(child)
