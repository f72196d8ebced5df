"""Names each part of a model by the attributes and list positions that lead to it.

Keras's own names and orders will not do: `variable.path` depends on how many layers the process has
made, and a variable's place in `model.weights` depends on what is frozen.
"""

import dataclasses
import re
from collections import Counter, UserList, deque
from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from relume import UnsupportedError
from relume.plugin import Keys
from relume_tf import _private
from relume_tf._framework.kinds import Kind, is_a, is_from_library, kind_of
from relume_tf._names import without_underscores

_AUTOMATIC_NAME = re.compile(r"variable(?:_(\d+))?", re.IGNORECASE)
_COLLECTIONS = (list, tuple, set, frozenset, deque, UserList, Mapping)
_PLAIN_DEPTH = 3
"""How many plain objects deep a model is searched for variables."""


class Part(NamedTuple):
    """One stateful object in a model, under one of the paths that lead to it."""

    keys: Keys
    value: Any
    kind: Kind
    model: Any
    """The outermost Keras layer on the way here."""
    hidden_under: Keys = ()
    """If the way here leads through a plain object, the path at which it leaves all others."""


def parts_of(root: object) -> list[Part]:
    """List the layers, variables and other stateful things, under each name that they have."""
    walk = _Walk()
    walk.visit(root, (), None)
    walk.visit_plain_objects()
    return walk.parts


def with_owners(parts: list[Part]) -> Iterator[tuple[Part, Part]]:
    """Give each part but the root, with the nearest other one on its path."""
    by_path = {part.keys: part for part in parts}
    for part in parts:
        if part.keys:
            keys = part.keys[:-1]
            while keys not in by_path:
                keys = keys[:-1]
            yield part, by_path[keys]


class _FirstVisit(NamedTuple):
    """What the walk found when it first met an object."""

    depth: int
    """The length of the path by which it came."""
    parts: list[Part]
    """The object and all that was new inside it. It is empty until the walk has left the object."""


class _Walk:
    """One walk through a model, which gathers `parts`.

    It enters each object once. If a layer is both `encoder` and `decoder`, the second visit only
    repeats what the first found: `encoder/kernel` gives `decoder/kernel`.
    """

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self._firsts: list[Part] = []
        """Each object under its first path alone."""
        self._seen: dict[int, _FirstVisit] = {}
        self._open: set[int] = set()
        """The lists and dicts that the walk is inside."""
        self._plain: list[tuple[Any, Keys]] = []
        """The objects of no known kind that have been met, and are yet to be searched."""
        self._hidden_under: Keys = ()

    def visit_plain_objects(self) -> None:
        """Add what only plain objects hold. It comes last, so that it changes no other's name."""
        if not self._plain:
            return
        taken = {part.keys[:depth] for part in self.parts for depth in range(len(part.keys) + 1)}
        searched: set[int] = set()
        for _ in range(_PLAIN_DEPTH):
            level, self._plain = self._plain, []
            for value, keys in level:
                if id(value) not in searched:
                    searched.add(id(value))
                    self._visit_plain(value, keys, taken)

    def _visit_plain(self, value: object, keys: Keys, taken: set[Keys]) -> None:
        depth = next((n for n in range(len(keys)) if keys[: n + 1] not in taken), None)
        if depth is None:
            return
        # Only a key that is text can be optional.
        self._hidden_under = (*keys[:depth], str(keys[depth]))
        keys = (*self._hidden_under, *keys[depth + 1 :])
        members = {name: v for name, v in vars(value).items() if _may_hold_state(v)}
        for name, member in zip(without_underscores([*members]), members.values(), strict=True):
            self.visit(member, (*keys, name), None)

    def visit(self, value: Any, keys: Keys, model: Any) -> None:
        kind = kind_of(value)
        if kind is None and _is_plain_object(value):
            self._plain.append((value, keys))
        elif kind is None:
            self._visit_container(value, keys, model)
        elif self._hidden_under and (id(value) in self._seen or kind is Kind.OPTIMIZER):
            # A helper often refers to parts of its model, or to the optimizer that trains it.
            return
        elif id(value) in self._seen:
            # A reference back to an enclosing object finds no parts yet, which ends the cycle.
            depth, parts = self._seen[id(value)]
            self.parts += [part._replace(keys=keys + part.keys[depth:]) for part in parts]
        else:
            self._visit_new(value, kind, keys, model)

    def _visit_new(self, value: Any, kind: Kind, keys: Keys, model: Any) -> None:
        self._seen[id(value)] = _FirstVisit(depth=len(keys), parts=[])
        start = len(self._firsts)
        if model is None and kind is Kind.LAYER:
            model = value
        part = Part(keys, value, kind, model, self._hidden_under)
        self.parts.append(part)
        self._firsts.append(part)
        # A lookup layer's vocabulary stands for its tables and counters.
        if kind in (Kind.LAYER, Kind.METRIC, Kind.HOLDER) and not is_a(value, "IndexLookup"):
            self._visit_members(value, kind, keys, model)
        self._seen[id(value)] = _FirstVisit(depth=len(keys), parts=self._firsts[start:])

    def _visit_container(self, value: Any, keys: Keys, model: Any) -> None:
        if id(value) in self._open:
            return
        self._open.add(id(value))
        if isinstance(value, set | frozenset):
            if not self._hidden_under and any(kind_of(item) for item in value):
                raise UnsupportedError(f"its set {keys[-1]!r} has no stable order; use a list")
        else:
            for key, child in _children(value):
                if _may_hold_state(child):
                    name = key if type(key) in (str, int) else str(key)
                    self.visit(child, (*keys, name), model)
        self._open.remove(id(value))

    def _visit_members(self, owner: Any, kind: Kind, keys: Keys, model: Any) -> None:
        members = {name: v for name, v in _private.attributes(owner) if _may_hold_state(v)}
        if is_a(owner, "Model"):
            members.pop("optimizer", None)
            if _private.is_graph(owner):
                members["layers"] = owner.layers
        for name, member in zip(without_underscores([*members]), members.values(), strict=True):
            self.visit(member, (*keys, name), model)
        if kind is Kind.LAYER:
            unnamed = [part for part in _private.own_parts(owner) if id(part) not in self._seen]
            for index, part in enumerate(p for p in unnamed if not is_a(p, "InputLayer")):
                self.visit(part, (*keys, "unnamed_layers", index), model)
            made_to_train, others = _private.own_variables(owner)
            tracked = [*made_to_train, *others]
        else:
            tracked = owner.variables if kind is Kind.METRIC else []
        for key, variable in _name_variables([v for v in tracked if id(v) not in self._seen]):
            self.visit(variable, (*keys, "weights", key), model)


def _may_hold_state(value: object) -> bool:
    if isinstance(value, _COLLECTIONS):
        return bool(value)
    return kind_of(value) is not None or _is_record(value) or _is_plain_object(value)


def _is_plain_object(value: object) -> bool:
    """Say whether this is an instance of the user's own class, of no kind that is known here."""
    if isinstance(value, (type, *_COLLECTIONS)) or _is_record(value) or is_from_library(value):
        return False
    return type(getattr(value, "__dict__", None)) is dict


def _is_record(value: object) -> bool:
    return isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(type(value))


def _children(container: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(container, Mapping):
        return container.items()
    if isinstance(container, _COLLECTIONS):
        return enumerate(container)
    if isinstance(container, SimpleNamespace):
        return vars(container).items()
    return [(f.name, getattr(container, f.name, None)) for f in dataclasses.fields(container)]


def given_name(variable: Any) -> str:
    """Give the name that `add_weight` got. tf_keras says "dense/kernel:0" for "kernel"."""
    return str(variable.name).rpartition("/")[2].partition(":")[0]


def _name_variables(tracked: list[Any]) -> Iterator[tuple[str | int, Any]]:
    """Give keys to variables that `add_weight` made and no attribute holds."""
    variables = [v for v in tracked if kind_of(v) is Kind.VARIABLE]
    numbered: list[tuple[int, Any]] = []
    counts: Counter[str] = Counter()
    for variable in variables:
        name = given_name(variable)
        if automatic := _AUTOMATIC_NAME.fullmatch(name):
            numbered.append((int(automatic[1] or 0), variable))
        else:
            yield f"{name}#{counts[name]}" if counts[name] else name, variable
            counts[name] += 1
    # The numbers differ from one build to the next, but their order is that of creation.
    yield from enumerate(variable for _, variable in sorted(numbered, key=lambda pair: pair[0]))
