"""Finds the weights that were trained in full beside the adapters, such as a head or biases."""

from dataclasses import dataclass, field
from typing import Any

from relume import ContractError, Leaf
from relume.plugin import Keys
from relume_tools._state.arrays import as_leaf, cast_leaf, fingerprint, is_floating
from relume_tools._state.names import label, segments
from relume_tools._state.trees import is_array
from relume_tools._work.lora.bases import Bases
from relume_tools._work.lora.pairs import is_adapter
from relume_tools._work.lora.wrappers import inside_model, plain


@dataclass
class Replacements:
    """The weights that go into the result as they are. `find_replacements` fills it."""

    replaced: dict[Keys, Leaf] = field(default_factory=dict)
    """By the path of the base weight whose place each takes."""
    added: dict[str, Leaf] = field(default_factory=dict)
    """Those that the base lacks, by their dotted names within PEFT's model."""


def _is_whole_weight(keys: Keys, *, name: str | None, is_apart: bool) -> bool:
    path = segments(keys)
    if "modules_to_save" in path[:-1]:
        adapter_name = path[path.index("modules_to_save") + 1]
        return adapter_name == name
    return is_apart and not is_adapter(keys) and "original_module" not in path


def find_replacements(
    own: dict[Keys, Any], source: dict[Keys, Any], bases: Bases, *, name: str | None, is_peft: bool
) -> Replacements:
    """Look among `source`, the values that hold the adapters, which may be the base's `own`.

    A weight that `source` omits replaces nothing, and the base must have it unchanged.
    """
    is_apart = source is not own
    found = Replacements()
    omitted: dict[Keys, str | None] = {}
    confirmed: set[str | None] = set()
    for keys, value in source.items():
        if not is_array(value) or not _is_whole_weight(keys, name=name, is_apart=is_apart):
            continue
        path = segments(keys)
        leaf = as_leaf(value, label(keys))
        within_model = inside_model(path) if is_peft and is_apart else ()
        place = bases.find(plain(path) if is_peft else path, within_model)
        if leaf.omitted:
            omitted[keys] = leaf.fingerprint
            if place is not None:
                _check_unchanged(as_leaf(own[place], label(place)), leaf, place)
                confirmed.add(leaf.fingerprint)
        elif place:
            base = as_leaf(own[place], label(place))
            is_frozen = leaf.trainable is False and leaf.role != "buffer"
            if not is_frozen:
                found.replaced[place] = (
                    cast_leaf(leaf, base.dtype) if is_floating(base.dtype) else leaf
                )
        elif is_peft:
            found.added[".".join(inside_model(path))] = leaf
        else:
            raise ContractError(f"{label(keys)} is no adapter, and the base has no such weight")
    # A published file holds just one of two tied names, so a match under any name will do.
    for keys, digest in omitted.items():
        if digest not in confirmed:
            raise ContractError(f"the base lacks {label(keys)}, which the adapters were trained on")
    return found


def _check_unchanged(base: Leaf, omitted: Leaf, place: Keys) -> None:
    if (base.shape, fingerprint(base)) != (omitted.shape, omitted.fingerprint):
        raise ContractError(
            f"{label(place)} is not the weight that these adapters were trained on: "
            "its fingerprint differs; give the same base, in the same dtype"
        )
