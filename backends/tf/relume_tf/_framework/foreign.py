"""Fits a live model to weights that another tool saved."""

from typing import Any

from relume import ContractError
from relume.plugin import Fields, Keys, Leaf, Scope, materialise, nest, spell
from relume_tf import _private
from relume_tf._framework.kinds import Kind, is_a, is_from
from relume_tf._framework.structure import Part
from relume_tf._names import keys_of


def foreign_content(model: Any, parts: list[Part], values: dict[Keys, Any], scope: Scope) -> Fields:
    """Give the values that such a file can hold, and warn of those that it cannot."""
    leaves: list[Leaf] = []
    materialise(scope.saved, leaves.append)
    if is_from(model, "keras") and _are_from_keras_file(leaves):
        kept = _as_in_keras_file(model, parts, values)
        present = set(map(id, kept.values()))
        lacking = [keys for keys, value in values.items() if id(value) not in present]
    else:
        seeds = [(*part.keys, "state") for part in parts if is_a(part.value, "SeedGenerator")]
        has_seeds = any(leaf.path.endswith("state") for leaf in leaves)
        lacking = [] if has_seeds else seeds
        kept = {keys: value for keys, value in values.items() if keys not in lacking}
    if lacking:
        names = ", ".join(map(spell, lacking[:3]))
        if len(lacking) > 3:
            names += ", ..."
        scope.warn(f"the file holds only weights, so these stay as they are: {names}")
    content = nest(kept)
    # A None in the content takes what was saved there, and drops it.
    if "optimizer" in scope.saved and "optimizer" not in content and is_a(model, "Model"):
        scope.warn("the file's optimizer is left out, because it stores its slots by position")
        content["optimizer"] = None
    if "save_counter" in scope.saved:
        content.setdefault("save_counter", None)
    return content


def _are_from_keras_file(leaves: list[Leaf]) -> bool:
    """Keras's own files keep every array in a group `vars`, as in `layers/dense/vars/0`."""
    return bool(leaves) and all(len(leaf.keys) > 1 and leaf.keys[-2] == "vars" for leaf in leaves)


def _as_in_keras_file(model: Any, parts: list[Part], values: dict[Keys, Any]) -> dict[Keys, Any]:
    """Lay the model out as Keras would in its file. Positions count only within one layer."""
    arrays = {id(part.value): values[part.keys] for part in parts if part.kind is Kind.VARIABLE}
    optimizers = [getattr(part.value, "optimizer", None) for part in parts]
    optimizers += [part.value for part in parts if part.kind is Kind.OPTIMIZER]
    laid_out: dict[Keys, Any] = {}
    for group, stored in _private.keras_file_layout(model, optimizers).items():
        for name, variable in stored.items():
            if id(variable) not in arrays:
                raise ContractError(
                    f"Keras computes what it stores for {group}, as for LoRA or quantised "
                    "layers; load this file with model.load_weights"
                )
            laid_out[keys_of(f"{group}/vars/{name}".lstrip("/"))] = arrays[id(variable)]
    return laid_out
