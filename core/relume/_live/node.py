"""One place in a state."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from relume._contracts.reconstruction import Build, Stage
from relume._data.errors import Error
from relume._data.leaf import Array
from relume._data.paths import Keys
from relume._plugins.roles import Branch

PATH_SHOWN = 80


class Node(Struct, eq=False):
    """An array, a branch, a container with children, a `Build`, or else a plain value.

    It describes the state as it was found. Only a `Walk` changes it, to look further in.
    """

    value: Any
    keys: Keys
    path: str
    stage: Stage
    array: Array | None = None
    branch: Branch | None = None
    content: Node | None = None
    """What a branch holds, once it is opened. It has the branch's own path."""
    children: dict[Any, Node] | None = None
    """A container's items. A list of plain values counts as one value, and has none."""
    wrapping: int = 0
    """How many branches lead here without adding a key."""
    optional: bool = False
    """True if the checkpoint may lack it. See `Fields.optional`."""
    refusal: str | None = None
    """Why an optional part cannot be stored. It is then not looked into."""
    parameter: Array | None = None
    """In the state of a `state_dict` object: the model's parameter that this array shows."""

    @property
    def label(self) -> str:
        return self.path or "the root"

    @property
    def is_build(self) -> bool:
        return type(self.value) is Build

    def blame(self, error: Error) -> Error:
        """Give an error like this one that starts with the node's path."""
        # A backend may have started with the path itself, or with that of a part of the node.
        opening = re.escape(self.path[:PATH_SHOWN])
        if len(self.path) < PATH_SHOWN:
            opening += "(/|:| is | has | holds )"
        if not self.path or re.match(opening, str(error)):
            return type(error)(str(error))
        return type(error)(f"{self.path}: {error}")

    def walk(self) -> Iterator[Node]:
        """Give this node and all below it. A branch that the caller opens meanwhile is entered."""
        yield self
        if self.content:
            yield from self.content.walk()
        for child in (self.children or {}).values():
            yield from child.walk()
