"""Checks the arrays that are handed to an object's own load, against those that it has now.

Such an object may grow, so another shape is refused only for a parameter of a model. Any other
array that has no like in the target is listed as unchecked. After the load, the object is asked
for its state again, which shows what it did not take.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from relume._contracts import trainable
from relume._data.errors import about, listing
from relume._data.leaf import Array, Leaf
from relume._data.paths import spell
from relume._live.node import Node
from relume._live.walk import Walk
from relume._plugins.roles import Branch
from relume._restore.context import Context
from relume._restore.ignored import Trace
from relume._restore.plan import Findings
from relume._restore.scope import RestoreScope


class LoadCheck:
    """The check of one object. It remembers the arrays that are to change their shape."""

    def __init__(self, context: Context, findings: Findings) -> None:
        self._context, self._findings = context, findings
        self._reshaped: dict[str, tuple[int, ...]] = {}
        self._trace: Trace | None = None

    def note_present(self, holder: object, present: Node) -> None:
        self._trace = Trace(holder, present)

    def compare(self, place: Node, leaf: Leaf, present: Node | None) -> None:
        if present and present.parameter and not _may_be_replaced(present, leaf):
            self._compare_parameter(place, leaf, present.parameter)
        elif present is None or present.array is None:
            self._findings.unchecked.append(place.path)
        elif present.array.shape != leaf.shape:
            self._findings.unchecked.append(place.path)
            self._reshaped[place.path] = present.array.shape

    def as_loaded(self, leaf: Leaf, present: Node | None) -> Leaf:
        """Under `cast=True` a parameter is converted here, since its load lets values overflow."""
        if self._context.options.cast is not True or not (present and present.parameter):
            return leaf
        dtype = present.parameter.dtype
        is_real = "complex" not in leaf.dtype.name and not leaf.variant
        return replace(leaf, dtype=dtype) if is_real else leaf

    def note_absent(self, present: Node) -> None:
        """Take a part of the object's present state that the checkpoint lacks."""
        if paths := [part.path for part in present.walk() if part.parameter]:
            self._findings.unchecked += paths
            self._findings.warnings.append(f"the checkpoint lacks the parameters {listing(paths)}")

    def confirming(self, node: Node, branch: Branch, walk: Walk, scope: RestoreScope) -> Branch:
        """Give the node's branch with a load that warns of what the object did not take."""

        def load_and_confirm(state: Any) -> object:
            trace = self._trace if self._trace and self._trace.begin(state) else None
            loaded = branch.rebuild(state)
            # The load has succeeded, whether or not the object can give its state so soon.
            with suppress(Exception):
                if trace or self._reshaped:
                    present = walk.open(walk.in_place_of(node, loaded), scope)
                    self._confirm_shapes(present, scope.warn)
                if trace and (ignored := trace.passed_over(loaded, present)):
                    names = listing((spell(keys) or "its state" for keys in ignored), 5)
                    scope.warn(
                        f"its own load did not take {names}, to judge by the state that it gives "
                        "now; have it load that, or name that in keep="
                    )
            return loaded

        return replace(branch, rebuild=load_and_confirm)

    def _confirm_shapes(self, present: Node, warn: Callable[[str], None]) -> None:
        """An array keeps its shape when it is broadcast to."""
        shapes = {part.path: part.array.shape for part in present.walk() if part.array}
        if same := [path for path, old in self._reshaped.items() if shapes.get(path) == old]:
            warn(f"{listing(same)} did not take the saved shape; build it as it was saved")

    def _compare_parameter(self, place: Node, leaf: Leaf, parameter: Array) -> None:
        findings, options = self._findings, self._context.options
        # A lazy or sharded parameter may not show its final shape.
        if leaf.shape != parameter.shape and (parameter.abstract or 0 in parameter.shape):
            findings.unchecked.append(place.path)
        elif leaf.shape != parameter.shape:
            findings.refuse(
                place,
                f"the saved shape is {leaf.shape}, and the target's is {parameter.shape}; build "
                "it as it was saved, or name it in keep=",
            )
        elif leaf.dtype != parameter.dtype and not options.cast:
            dtypes = f"the saved dtype is {leaf.dtype}, and the target's is {parameter.dtype}"
            findings.warnings.append(about(place.path, f"{dtypes}; pass cast=True to allow that"))
        change = trainable.compare(place.path, leaf.trainable, parameter.trainable, parameter)
        if change and options.check_trainable:
            findings.trainable_changes.append(change)


def _may_be_replaced(present: Node, leaf: Leaf) -> bool:
    """An object may swap a parameter of its own, which is in no model, for one of another shape."""
    parameter = present.parameter
    return parameter is not None and parameter is present.array and parameter.shape != leaf.shape
