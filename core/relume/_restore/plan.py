"""What matching gives: for each node what it becomes, and all that was found on the way.

These are plain values. Making them changes nothing in the target.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct
from numpy.typing import NDArray

from relume._contracts.reconstruction import Stage
from relume._contracts.trainable import Change
from relume._data.leaf import Array, Leaf
from relume._live.node import Node


class Keep(Struct):
    """The value stays as it is."""

    value: Any


class Replace(Struct):
    """The value gives way to another, which needs no reading."""

    value: Any
    into: Any = None
    """If set, the target's own container, which takes the value's items and keeps its place."""


class Fill(Struct, eq=False):
    """An array is filled from a stored leaf or a saved number. Tied places share one `Fill`."""

    value: Any
    """What the target has there now, or None if the array is made anew."""
    label: str
    stage: Stage
    array: Array
    source: Leaf | NDArray[Any]


class Descend(Struct):
    """The parts have steps of their own, and the value is rebuilt from theirs when they change."""

    value: Any
    stage: Stage
    parts: dict[Any, Step]
    rebuild: Callable[[dict[Any, Any]], object]
    always: bool = False
    """Rebuild once, even if no part changes."""
    is_object: bool = False
    """True for a branch, and false for a container."""
    is_copy: bool = False
    """True if `value` is a copy, which the parent must take in place of what it holds."""
    confirm: Callable[[], None] | None = None
    """Called after the last stage, if the value was rebuilt."""


class Construct(Struct, eq=False):
    """A `Build` is called, and what it gives is then matched in its place."""

    node: Node
    saved_path: str
    saved: Any
    """The saved tree that the Build may look at, or `ABSENT`."""


Step = Keep | Replace | Fill | Descend | Construct


class Missing(NamedTuple):
    """A node that the checkpoint lacks, and the saved path that was looked for."""

    node: Node
    saved_path: str


class Resized(NamedTuple):
    """A per-rank value that has nothing for this rank, and that `on_resize` does not settle."""

    label: str
    saved_size: int
    has_remedy: bool


class Omitted(NamedTuple):
    """An array that must already hold the values of a leaf that was not stored."""

    node: Node
    leaf: Leaf


@dataclass
class Findings:
    """What one round of matching notes beside its steps. The verdict judges it."""

    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    cast: list[str] = field(default_factory=list)
    without_factory: list[str] = field(default_factory=list)
    """The defaultdicts that get a factory from neither the checkpoint nor the target."""
    missing: list[Missing] = field(default_factory=list)
    resized: list[Resized] = field(default_factory=list)
    omitted: list[Omitted] = field(default_factory=list)
    trainable_changes: list[Change] = field(default_factory=list)
    unwritten: list[tuple[str, Array]] = field(default_factory=list)
    """The arrays that are kept or omitted, and so must not change through another view."""
    taken: set[str] = field(default_factory=set)
    """The saved paths that are accounted for."""
    taken_whole: set[str] = field(default_factory=set)
    """The saved subtrees that are accounted for, with all that is under them."""

    def refuse(self, node: Node, problem: object) -> None:
        self.problems.append(f"{node.label}: {problem}")


@dataclass
class Plan:
    """One round of matching: of the whole target at first, and later of what a `Build` gave."""

    root: Step
    findings: Findings = field(default_factory=Findings)
    fills: list[Fill] = field(default_factory=list)
    builds: list[Construct] = field(default_factory=list)
    """In the order in which they are called."""
    staying: list[Node] = field(default_factory=list)
    """The nodes whose arrays remain in the target, so that `donate` must spare them."""
