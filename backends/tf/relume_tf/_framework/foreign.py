"""Fits a live model to weights that another tool saved."""

from typing import Any

from relume.plugin import Branch, Fields, Keys, Leaf, Scope, Stage, dig, materialise, nest, spell
from relume_tf._errors import listing
from relume_tf._framework.foreign_optimizers import RESTORED
from relume_tf._framework.keras_files import are_from_keras_file, as_in_keras_file
from relume_tf._framework.kinds import Kind, is_a, is_from, kind_of
from relume_tf._framework.structure import Part, given_name, with_owners
from relume_tf._framework.unread import groups_named, unread
from relume_tf._notes import FOREIGN_OPTIMIZER, note_of


def foreign_content(model: Any, parts: list[Part], values: dict[Keys, Any], scope: Scope) -> Fields:
    """Give the values that such a file can hold, and warn of those that it cannot."""
    leaves: list[Leaf] = []
    materialise(scope.saved, leaves.append)
    if kind_of(model) is Kind.LAYER and are_from_keras_file(leaves):
        kept = as_in_keras_file(model, parts, values, scope)
    else:
        kept = _as_in_tf_train(parts, values, scope)
        if not any(leaf.path.endswith("state") for leaf in leaves):
            for part in parts:
                if is_a(part.value, "SeedGenerator"):
                    kept.pop((*part.keys, "state"), None)
    present = set(map(id, kept.values()))
    present |= {id(values[part.keys]) for part in _other_names(parts, values, present)}
    if lacking := [keys for keys, value in values.items() if id(value) not in present]:
        names = listing([spell(keys) for keys in lacking])
        scope.warn(f"the file holds only weights, so these stay as they are: {names}")
    if is_a(model, "Model"):
        for keys, saved in groups_named("optimizer", scope.saved):
            if len(keys) == 1 or note_of(saved, FOREIGN_OPTIMIZER) is not None:
                kept.setdefault(keys, _left_to_another_item(saved, scope))
    if "save_counter" in scope.saved:
        kept.setdefault(("save_counter",), unread(scope.saved["save_counter"]))
    return nest(kept)


def _other_names(parts: list[Part], values: dict[Keys, Any], present: set[int]) -> list[Part]:
    """Give each name of the variables that are filled under one of their names."""
    variables = [part for part in parts if part.kind is Kind.VARIABLE]
    filled = {id(part.value) for part in variables if id(values[part.keys]) in present}
    return [part for part in variables if id(part.value) in filled]


def _left_to_another_item(saved: Any, scope: Scope) -> Branch:
    """Pass over a saved optimizer. Only after the optimizers' stage is it known if one took it."""

    def warn_unless_restored(_: object) -> None:
        if not note_of(saved, RESTORED):
            scope.warn(
                "the file's optimizer is left out; to restore it, make an optimizer an item of the "
                "target, with its saved path in sources"
            )

    return Branch(lambda _: unread(saved), warn_unless_restored, Stage.STATE)


def _as_in_tf_train(parts: list[Part], values: dict[Keys, Any], scope: Scope) -> dict[Keys, Any]:
    """Move each variable that the file has in another place than its own."""
    moved: dict[Keys, Keys] = {}
    for part, owner in with_owners(parts):
        # tf_keras knows a weight by the name that `add_weight` got, before that of its attribute.
        if part.kind is Kind.VARIABLE and is_from(owner.value, "tf_keras"):
            by_name = (*owner.keys, given_name(part.value))
            is_elsewhere = dig(scope.saved, part.keys) is None and by_name not in values
            if is_elsewhere and isinstance(dig(scope.saved, by_name), Leaf):
                moved[part.keys] = by_name
    return {moved.get(keys, keys): value for keys, value in values.items()}
