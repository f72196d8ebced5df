"""Carries out the plans. Nothing else in a restore changes the target."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import Any

from relume._contracts import trainable
from relume._contracts.placement import Donation
from relume._contracts.reconstruction import Stage
from relume._data.values import refill
from relume._formats.reader import Reader
from relume._formats.reshaping.derived import derivation_of
from relume._restore.plan import Construct, Descend, Fill, Keep, Plan, Replace, Step
from relume._restore.transfer import transfer

_Route = tuple[Any, ...]
"""The keys that lead from a step down to one of its Builds."""
_NO_PARTS: Mapping[Any, Any] = {}


class _Progress:
    """How far one step has come, and the value that stands in its place so far."""

    __slots__ = ("has_begun", "is_done", "parts", "step", "value")

    def __init__(self, step: Step) -> None:
        self.step = step
        self.value: Any = step.node.value if isinstance(step, Construct) else step.value
        self.parts: Mapping[Any, _Progress] = _NO_PARTS
        if type(step) is Descend:
            self.parts = {key: _Progress(part) for key, part in step.parts.items()}
        self.has_begun = self.is_done = False


class Applier:
    """The target as it is being restored. It takes the plan of each round, and loads by stages."""

    def __init__(self, reader: Reader, plan: Plan, *, donate: bool) -> None:
        self.modified = False
        """Whether the target may differ from what it was."""
        self._reader = reader
        self._donation = Donation() if donate else None
        self._waiting: dict[Stage, list[Fill]] = {stage: [] for stage in Stage}
        self._filled: dict[Fill, object] = {}
        self._trainable_changes: list[trainable.Change] = []
        self._built: dict[Construct, _Progress] = {}
        self._routes: dict[Construct, _Route] = {}
        self._confirmations: dict[Callable[[], None], None] = {}
        self._just_built: _Route = ()
        """Where the newest Build stands. The rest of the models are loaded already."""
        self._root = self._take(plan, ())

    @property
    def state(self) -> Any:
        return self._root.value

    def add_built(self, place: Construct, plan: Plan) -> None:
        self._just_built = self._routes[place]
        self._built[place] = self._take(plan, self._just_built)

    def load(self, stage: Stage) -> None:
        """Fill the arrays of a stage, and then rebuild what holds them, from the leaves up."""
        changes, self._trainable_changes = self._trainable_changes, []
        self.modified |= bool(changes)
        trainable.undo(changes)
        fills, self._waiting[stage] = self._waiting[stage], []
        if any(self._donation or fill.array.storage is not None for fill in fills):
            self.modified = True
        self._filled |= transfer(self._reader, fills, self._donation)
        route, self._just_built = self._just_built, ()
        self._advance(self._root, stage, route)
        if stage is max(Stage):
            for confirm in self._confirmations:
                confirm()

    def _take(self, plan: Plan, route: _Route) -> _Progress:
        if plan.builds:
            self._routes.update(_routes_to_builds(plan.root, route))
        self._trainable_changes += plan.findings.trainable_changes
        for fill in plan.fills:
            self._waiting[fill.stage].append(fill)
        if self._donation:
            nodes = (part for node in plan.staying for part in node.walk())
            self._donation.spare(node.array for node in nodes if node.array)
            # An array that grows is read as it is replaced, perhaps in several places.
            derivations = (derivation_of(fill.source) for fill in plan.fills)
            self._donation.spare(found.kept for found in derivations if found and found.kept)
        return _Progress(plan.root)

    def _advance(self, progress: _Progress, stage: Stage, route: _Route = ()) -> bool:
        """Do all of a step that a stage allows. Say whether its parent must be rebuilt.

        With a route, only the parts along it can have anything to do.
        """
        step = progress.step
        if progress.is_done:
            return False
        if type(step) is Fill:
            if step not in self._filled:
                return False
            progress.value, progress.is_done = self._filled[step], True
            return progress.value is not step.value
        if type(step) is Descend:
            if step.stage > stage:
                return False
            if route and progress.has_begun:
                return self._advance_along(progress, step, stage, route)
            return self._advance_parts(progress, step, stage)
        if type(step) is Construct:
            return step in self._built and self._advance_built(progress, step, stage, route)
        if type(step) is Replace and step.into is not None:
            self.modified |= not isinstance(step.into, tuple | frozenset)
            progress.value = refill(step.into, dict(enumerate(step.value)))
        progress.is_done = True
        return not isinstance(step, Keep)

    def _advance_parts(self, progress: _Progress, step: Descend, stage: Stage) -> bool:
        is_first = not progress.has_begun
        progress.has_begun = True
        # A list, and not a generator: every part must advance, whatever the first one says.
        changes = [self._advance(part, stage) for part in progress.parts.values()]
        progress.is_done = all(map(attrgetter("is_done"), progress.parts.values()))
        is_new = is_first and step.is_copy
        if not any(changes) and not (is_first and step.always):
            return is_new
        return self._rebuild(progress, step) or is_new

    def _advance_along(
        self, progress: _Progress, step: Descend, stage: Stage, route: _Route
    ) -> bool:
        part = progress.parts[route[0]]
        if not self._advance(part, stage, route[1:]):
            return False
        if step.is_object or type(progress.value) not in (dict, list):
            return self._rebuild(progress, step)
        progress.value[route[0]] = part.value
        return True

    def _rebuild(self, progress: _Progress, step: Descend) -> bool:
        self.modified |= step.is_object or not isinstance(progress.value, tuple)
        if step.confirm:
            self._confirmations[step.confirm] = None
        before = progress.value
        progress.value = step.rebuild({key: part.value for key, part in progress.parts.items()})
        # A container that was refilled counts as changed, though it is the same object. It may be
        # a stand-in, such as the Fields of a model, whose object has yet to take the new parts.
        return progress.value is not before or not step.is_object

    def _advance_built(
        self, progress: _Progress, step: Construct, stage: Stage, route: _Route
    ) -> bool:
        built = self._built[step]
        has_changed = self._advance(built, stage, route) or not progress.has_begun
        progress.value, progress.has_begun, progress.is_done = built.value, True, built.is_done
        self.modified = True
        return has_changed


def _routes_to_builds(step: Step, route: _Route) -> Iterator[tuple[Construct, _Route]]:
    if type(step) is Construct:
        yield step, route
    elif type(step) is Descend:
        for key, part in step.parts.items():
            yield from _routes_to_builds(part, (*route, key))
