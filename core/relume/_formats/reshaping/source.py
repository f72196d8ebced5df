"""An expression over saved leaves. It knows no checkpoint, and so no shapes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from operator import index
from types import EllipsisType
from typing import Any, Literal, SupportsIndex

Operation = Literal["leaf", "transpose", "reshape", "index", "stack", "concatenate"]
Index = SupportsIndex | slice | EllipsisType | None
_INPUTS_SHOWN = 3


class Source:
    """A saved array, to be transposed, reshaped, sliced or joined as it is restored.

    `Source(path)` names the array, and stands wherever a saved path does in `sources`. Indexing and
    the methods work as in NumPy, but each gives a new `Source` and reads nothing.

    >>> Source.stack([Source(f"h.{i}.weight").T for i in range(2)])[:, :8]
    Source.stack([Source('h.0.weight').T, Source('h.1.weight').T])[:, :8]
    """

    __slots__ = ("_argument", "_inputs", "_operation")
    # Indexing never fails here, so iterating by it would never end.
    __iter__ = None

    def __init__(self, path: str) -> None:
        if not isinstance(path, str):
            raise TypeError(f"a Source takes a saved path as text, not {path!r}")
        self._operation: Operation = "leaf"
        self._argument: Any = path.strip("/")
        self._inputs: tuple[Source, ...] = ()

    def __repr__(self) -> str:
        return spell_source(self, repr)

    @property
    def T(self) -> Source:
        """The array with its axes reversed."""
        return self.transpose()

    def transpose(self, *axes: SupportsIndex | Iterable[SupportsIndex]) -> Source:
        """Put the axes in this order, or reverse them if none are given."""
        return _step("transpose", _integers(axes) if axes else None, (self,))

    def reshape(self, *shape: SupportsIndex | Iterable[SupportsIndex]) -> Source:
        """Give the values another shape, in C order. One size may be -1."""
        return _step("reshape", _integers(shape), (self,))

    def __getitem__(self, key: Index | tuple[Index, ...]) -> Source:
        items = tuple(map(_basic_index, key if isinstance(key, tuple) else (key,)))
        if items.count(...) > 1:
            raise IndexError("an index can have only one ellipsis")
        return _step("index", items, (self,))

    @staticmethod
    def stack(sources: Iterable[Source], axis: SupportsIndex = 0) -> Source:
        """Join arrays of one shape along a new axis."""
        return _step("stack", index(axis), _several(sources))

    @staticmethod
    def concatenate(sources: Iterable[Source], axis: SupportsIndex = 0) -> Source:
        """Join arrays along an axis that they have."""
        return _step("concatenate", index(axis), _several(sources))


def saved_paths(source: str | Source) -> list[str]:
    """Give each saved path that a value of `sources` names, once."""
    if isinstance(source, str):
        return [source]
    if source._operation == "leaf":
        return [source._argument]
    return list(dict.fromkeys(path for part in source._inputs for path in saved_paths(part)))


def spell_source(source: Source, spell_path: Callable[[str], str]) -> str:
    """Give the text of an expression. A long list of inputs is cut short."""
    operation, argument, inputs = source._operation, source._argument, source._inputs
    if operation == "leaf":
        return f"Source({spell_path(argument)})"
    first = spell_source(inputs[0], spell_path)
    if operation == "index":
        return f"{first}[{', '.join(map(_spell_index, argument)) or '()'}]"
    if operation in ("transpose", "reshape"):
        return (
            f"{first}.T" if argument is None else f"{first}.{operation}({str([*argument])[1:-1]})"
        )
    parts = [first, *(spell_source(part, spell_path) for part in inputs[1:_INPUTS_SHOWN])]
    if len(inputs) > _INPUTS_SHOWN:
        parts.append(f"and {len(inputs) - _INPUTS_SHOWN} more")
    axis = f", axis={argument}" if argument else ""
    return f"Source.{operation}([{', '.join(parts)}]{axis})"


def _step(operation: Operation, argument: object, inputs: tuple[Source, ...]) -> Source:
    made = Source("")
    made._operation, made._argument, made._inputs = operation, argument, inputs
    return made


def _integers(given: tuple[Any, ...]) -> tuple[int, ...]:
    """Take `f(2, 3)` and `f((2, 3))` alike."""
    is_packed = len(given) == 1 and isinstance(given[0], Iterable)
    return tuple(map(index, given[0] if is_packed else given))


def _several(sources: Iterable[Source]) -> tuple[Source, ...]:
    parts = tuple(sources)
    if not parts:
        raise ValueError("there must be at least one Source to join")
    for part in parts:
        if not isinstance(part, Source):
            raise TypeError(f"only Sources can be joined, not {part!r}; write Source(path)")
    return parts


def _basic_index(item: Any) -> Index:
    if item is None or item is ...:
        return item
    if isinstance(item, slice):
        ends = [None if end is None else index(end) for end in (item.start, item.stop, item.step)]
        if ends[2] == 0:
            raise ValueError("the step of a slice cannot be zero")
        return slice(*ends)
    is_array = getattr(item, "ndim", 0) > 0
    if isinstance(item, bool) or is_array or not isinstance(item, SupportsIndex):
        raise TypeError(
            f"a Source takes integers, slices, ... and None as indices, not {item!r}; to pick "
            "several rows, stack or concatenate them"
        )
    return index(item)


def _spell_index(item: Index) -> str:
    if isinstance(item, slice):
        ends = ("" if end is None else str(end) for end in (item.start, item.stop, item.step))
        return ":".join(ends).removesuffix(":")
    return "..." if item is ... else str(item)
