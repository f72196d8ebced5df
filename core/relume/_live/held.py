"""Finds the parameters among the arrays that a `state_dict` object gives.

`model.state_dict()` gives bare arrays, which say neither what they are nor whether they train.
The model knows, and shares their storage, so it is looked for among the object's attributes.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from relume._contracts.reconstruction import Stage
from relume._data.leaf import Array
from relume._data.paths import Keys
from relume._data.values import IMMUTABLE
from relume._live.attributes import attributes_of
from relume._live.node import Node
from relume._live.stateful import OwnState
from relume._live.walk import Walk

_DEPTH = 3
_ITEMS_SEARCHED = 64
"""Of each container. A longer one holds data, and not models."""


def note_parameters(node: Node) -> None:
    """Set `parameter` for each array in an opened branch that is a parameter, or a view of one.

    It is the array itself only for a parameter that is given as it is, and belongs to no model.
    """
    if not isinstance(node.branch, OwnState) or node.content is None:
        return
    parts = [(part, part.array) for part in node.content.walk() if part.array]
    if all(array.framework == "numpy" for _, array in parts):
        return
    held = _Search(given=[array.value for _, array in parts]).parameters_of(node.value)
    for part, array in parts:
        part.parameter = held.get(array.storage, array if _is_parameter(array) else None)


def _is_parameter(array: Array) -> bool:
    return array.role == "parameter"


@dataclass
class _QuietScope:
    """Lists a model as a save would. The model is not in the state, so nothing is said of it."""

    path: str = ""
    restoring: bool = False
    trust: bool = False
    saved: Any = None

    def id_of(self, parameter: object, among: object = None) -> Keys | None:
        return None

    def arrays(self) -> Sequence[Array]:
        return ()

    def kept(self) -> Sequence[object]:
        return ()

    def expect(self, value: object, message: str) -> None:
        pass

    def warn(self, message: str) -> None:
        pass


class _Search:
    """One search through an object's attributes. It remembers what it has met."""

    def __init__(self, given: Sequence[object]) -> None:
        self._walk = Walk(lenient=True)
        self._met = set(map(id, given))

    def parameters_of(self, holder: object) -> dict[Hashable, Array]:
        arrays = self._in_parts(holder, _DEPTH)
        return {a.storage: a for a in arrays if _is_parameter(a) and a.storage is not None}

    def _in_parts(self, holder: object, depth: int) -> Iterator[Array]:
        parts = list(attributes_of(holder).values())
        if isinstance(holder, dict | list | tuple):
            parts += islice(
                holder.values() if isinstance(holder, dict) else holder, _ITEMS_SEARCHED
            )
        for part in parts:
            if type(part) in IMMUTABLE or id(part) in self._met:
                continue
            self._met.add(id(part))
            # It is not in the state, so it must not fail the call. Its arrays count as bare.
            with suppress(Exception):
                yield from self._in(part, depth)

    def _in(self, value: object, depth: int) -> Iterator[Array]:
        described = self._walk.ask_frameworks(value)
        if isinstance(described, Array):
            yield described
        elif described is None:
            yield from self._in_parts(value, depth - 1) if depth > 1 else ()
        elif described.stage is Stage.MODEL and not described.replaced:
            content = self._walk.open(self._walk.root(described), _QuietScope())
            yield from (part.array for part in content.walk() if part.array)
