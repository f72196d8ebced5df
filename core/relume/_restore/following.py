"""How slots and gradients follow a weight that grows, or that comes through a `Source`.

Such a companion is known by its path, which holds the end of its weight's: `opt/0/mu/embed/table`
goes with `params/embed/table`. One whose path has no name in it is known by its shape.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from relume._contracts.reconstruction import Stage
from relume._data.boxes import Shape
from relume._data.errors import ContractError
from relume._data.leaf import Leaf
from relume._data.paths import loosen
from relume._data.record import Record
from relume._data.values import SEQUENCES, entries, is_plain, remake
from relume._formats.reshaping.derived import derivation_of, derive, parts_of
from relume._formats.reshaping.source import Source, saved_paths, spell_source
from relume._live.node import Node

COMPANION_STAGES = (Stage.OPTIMIZER, Stage.GRADIENTS)
_LEAVE_OUT = "leave the optimizer out of the target, or name it in keep="


def is_companion(node: Node) -> bool:
    assert node.array
    if node.stage in COMPANION_STAGES:
        return node.array.role != "parameter"
    return node.array.role in ("slot", "gradient")


@dataclass(frozen=True, eq=False)
class _Weight:
    """An array of a model, and what becomes of its saved values on their way to it."""

    label: str
    leaves: Sequence[Leaf]
    source: Source | None
    read_shape: Shape
    """The shape of the saved values, after the steps of `source`."""
    shape: Shape

    @property
    def saved_shape(self) -> Shape:
        return self.leaves[0].shape if self.leaves else self.shape

    @property
    def steps(self) -> str | None:
        return spell_source(self.source, lambda path: "") if self.source else None

    @property
    def growth(self) -> set[tuple[int, int]]:
        """The old and the new size of each axis that grows."""
        sizes = zip(self.read_shape, self.shape, strict=False)
        return {(old, new) for old, new in sizes if old != new}

    def companion_shape(self, saved: Shape) -> Shape:
        """Give the shape that a saved companion is to have. A factored one has axes of 1."""
        if saved == self.saved_shape:
            return self.shape
        if self.source or len(saved) != len(self.shape):
            return saved
        axes = [*zip(saved, self.read_shape, self.shape, strict=False)]
        if all(own in (1, old) for own, old, _ in axes):
            return tuple(1 if own == 1 else new for own, _, new in axes)
        return saved


class Following:
    """The weights that one restore has matched so far, by the ends of their names."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._unindexed: list[tuple[Node, Leaf | None]] = []
        self._is_any_changed = False
        self._by_ending: dict[tuple[str, ...], list[_Weight]] = {}
        """By its own path, and by those that it is read from, under which an optimizer finds it."""
        self._by_own_ending: dict[tuple[str, ...], list[_Weight]] = {}
        self._by_shape: dict[Shape, list[_Weight]] = {}
        self._by_object: dict[int, _Weight] = {}
        self._as_saved: list[tuple[Node, Leaf]] = []
        """The companions that were given no steps, whose weights a Build may yet make."""
        self._has_new_source = False
        self._readers: dict[Leaf, set[int]] = {}
        """For each saved leaf, the IDs of the live objects that are read from it."""

    def add_weight(self, node: Node, leaf: Leaf | None) -> None:
        """Note an array of a model, and the leaf that it is read from, unless it is kept."""
        assert node.array
        self._unindexed.append((node, leaf))
        if leaf and (derivation_of(leaf) or leaf.shape != node.array.shape):
            self._is_any_changed = True
            self._has_new_source |= derivation_of(leaf) is not None

    def clear(self) -> None:
        self._unindexed.clear()
        self._as_saved.clear()

    def require_one_state(self, parameter: object) -> None:
        """Refuse to find saved state for a parameter that is not made of one leaf of its own."""
        if not self._is_any_changed:
            return
        self._index()
        weight = self._by_object.get(id(parameter))
        if weight is None or weight.source is None:
            return
        if len(weight.leaves) > 1 or len(self._readers[weight.leaves[0]]) > 1:
            raise ContractError(
                f"{weight.label} comes from {weight.source!r}, and the state of an optimizer "
                f"cannot follow parameters that are joined or divided; {_LEAVE_OUT}"
            )

    def as_followed(self, saved: Any) -> Any:
        """Give a saved tree in which each companion has the shape that it is about to get."""
        if not self._is_any_changed:
            return saved
        if type(saved) is Leaf:
            weights = self._weights_of(saved.path, saved.shape, at_end=False)
            shapes = {weight.companion_shape(saved.shape) for weight in weights}
            if saved.role == "parameter" or len(shapes) != 1 or saved.shape in shapes:
                return saved
            return replace(saved, shape=shapes.pop(), notes=None)
        if (isinstance(saved, dict) or type(saved) in SEQUENCES) and not is_plain(saved):
            return remake(saved, {key: self.as_followed(part) for key, part in entries(saved)})
        return saved

    def rearranged(self, node: Node, leaf: Leaf) -> Leaf:
        """Give a companion's leaf the steps that its weight's went through."""
        weights = self._weights_of_node(node, leaf)
        weight = next((weight for weight in weights if weight.source), None)
        if derivation_of(leaf):
            return leaf
        if weight is None or weight.source is None:
            self._as_saved.append((node, leaf))
            return leaf
        if any(other.steps != weight.steps for other in weights):
            problem = "and it may as well go with an array that does not"
        elif len(weight.leaves) > 1 or leaf.shape != weight.saved_shape:
            problem = "and it does not have one value for each of those"
        else:
            saved = dict.fromkeys(saved_paths(weight.source), leaf)
            return derive(weight.source, saved, self._record)
        own = "give it a Source of its own, " if node.stage is Stage.MODEL else ""
        raise ContractError(
            f"it goes with {weight.label}, whose values come from {weight.source!r}, {problem}; "
            f"{own}{_LEAVE_OUT}"
        )

    def grows(self, node: Node, leaf: Leaf) -> bool:
        """Say whether a companion is larger than its leaf only in the ways that its weight is."""
        assert node.array
        own = _Weight(node.label, (), None, leaf.shape, node.array.shape)
        return any(own.growth <= weight.growth for weight in self._weights_of_node(node, leaf))

    def left_behind(self, node: Node, leaf: Leaf) -> str | None:
        """Name the grown weight of a companion whose shape, taken from the file, is outdated."""
        weights = self._weights_of_node(node, leaf)
        if node.stage is Stage.MODEL or not weights:
            return None
        if all(w.growth and not set(leaf.shape) <= {1, *w.shape} for w in weights):
            return weights[0].label
        return None

    def unfollowed(self, place: Node, leaf: Leaf) -> str | None:
        """Name a changed weight that goes with a leaf which an object is handed as it was saved."""
        if not self._is_any_changed or place.stage is Stage.MODEL:
            return None
        weights = self._weights_of(place.path, leaf.shape, at_end=False)
        changed = (w for w in weights if w.saved_shape == leaf.shape and (w.source or w.growth))
        return next((weight.label for weight in changed), None)

    def too_early(self) -> Iterator[str]:
        """Refuse each companion of an earlier round whose weight now comes through a `Source`."""
        waiting, self._has_new_source = self._as_saved if self._has_new_source else [], False
        for node, leaf in waiting:
            for weight in self._weights_of_node(node, leaf):
                if weight.source:
                    yield (
                        f"{node.label}: it goes with {weight.label}, which a later Build takes "
                        f"from {weight.source!r}; make the optimizer a Build too, after that one"
                    )

    def _weights_of_node(self, node: Node, leaf: Leaf) -> list[_Weight]:
        if not self._is_any_changed:
            return []
        shape = parts_of(leaf)[0].shape
        return self._weights_of(node.path, shape, at_end=node.stage is Stage.MODEL)

    def _weights_of(self, path: str, shape: Shape, *, at_end: bool) -> list[_Weight]:
        """Give the weights that a companion may go with. A counter goes with none.

        With `at_end`, the path is the target's own and ends with the weight's, as in optax.
        """
        self._index()
        runs = _runs(loosen(path).split("/"), at_end=at_end)
        index = self._by_own_ending if at_end else self._by_ending
        named = next((index[run] for run in runs if run in index), [])
        if not shape:
            return []
        if not named:
            return self._by_shape.get(shape, [])
        alike = [weight for weight in named if weight.saved_shape == shape]
        return alike or (named if prod(shape) > 1 else [])

    def _index(self) -> None:
        for node, leaf in self._unindexed:
            assert node.array
            derivation, shape = derivation_of(leaf), node.array.shape
            weight = _Weight(
                label=node.label,
                leaves=parts_of(leaf) if leaf else (),
                source=derivation.source if derivation else None,
                read_shape=leaf.shape if leaf else shape,
                shape=shape,
            )
            self._by_object[id(node.value)] = weight
            self._by_shape.setdefault(weight.saved_shape, []).append(weight)
            for ending in _runs(loosen(node.path).split("/"), at_end=True):
                self._by_own_ending.setdefault(ending, []).append(weight)
            paths = {node.path}
            for part in weight.leaves:
                self._readers.setdefault(part, set()).add(id(node.value))
                paths |= {part.path, self._record.owner(part).path}
            names = [loosen(path).split("/") for path in paths]
            for ending in {run for name in names for run in _runs(name, at_end=True)}:
                self._by_ending.setdefault(ending, []).append(weight)
        self._unindexed.clear()


def _runs(names: list[str], *, at_end: bool) -> Iterator[tuple[str, ...]]:
    """Give the stretches of a path: the longest first, and of those the last."""
    for length in range(len(names), 0, -1):
        for stop in [len(names)] if at_end else range(len(names), length - 1, -1):
            yield tuple(names[stop - length : stop])
