"""Lays a live model out as one of Keras's own files has it."""

from typing import Any

from relume import ContractError
from relume.plugin import Keys, Leaf, Scope, spell
from relume_tf import _private
from relume_tf._framework.kinds import Kind, is_from
from relume_tf._framework.structure import Part
from relume_tf._framework.unread import groups_named, unread
from relume_tf._names import keys_of


def are_from_keras_file(leaves: list[Leaf]) -> bool:
    """Keras's own files keep every array in a group `vars`, as in `layers/dense/vars/0`."""
    return bool(leaves) and all(len(leaf.keys) > 1 and leaf.keys[-2] == "vars" for leaf in leaves)


def as_in_keras_file(
    model: Any, parts: list[Part], values: dict[Keys, Any], scope: Scope
) -> dict[Keys, Any]:
    """Lay the model out as Keras would in its file. Positions count only within one layer."""
    library = "keras" if is_from(model, "keras") else "tf_keras"
    arrays = {id(part.value): values[part.keys] for part in parts if part.kind is Kind.VARIABLE}
    own_optimizers = {id(part.value) for part in parts if part.kind is Kind.OPTIMIZER}
    compiled = [getattr(part.value, "optimizer", None) for part in parts]
    passed_over = [optimizer for optimizer in compiled if id(optimizer) not in own_optimizers]
    groups = _private.keras_file_groups(model, library, passed_over)
    laid_out: dict[Keys, Any] = {}
    for part in parts:
        if (group := groups.get(id(part.value))) is None:
            continue
        keys = keys_of(group.path) if group.path else ()
        if part.kind is Kind.OPTIMIZER and _private.positions(part.value) is None:
            scope.warn(f"to restore {spell(part.keys)} from this file, build it first")
        elif part.kind is Kind.OPTIMIZER:
            laid_out[keys] = part.value
        # tf_keras numbers a model's own metrics among those of `compile`, which may be lacking.
        elif library == "keras" or "metrics" not in keys:
            for name, variable in _stored_variables(part.value, group.values).items():
                if id(variable) not in arrays:
                    raise ContractError(
                        f"Keras computes what it stores for {group.path}, as for LoRA or "
                        "quantised layers; load this file with model.load_weights"
                    )
                laid_out[(*keys, "vars", *keys_of(name))] = arrays[id(variable)]
    if library == "tf_keras":
        laid_out |= {
            keys: unread(metrics) for keys, metrics in groups_named("metrics", scope.saved)
        }
    return laid_out


def _stored_variables(owner: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """tf_keras stores copies, by default of a layer's own variables."""
    if is_from(owner, "tf_keras") and _private.stores_own_variables(owner):
        made_to_train, others = _private.own_variables(owner)
        return dict(zip(stored, [*made_to_train, *others], strict=True))
    return stored
