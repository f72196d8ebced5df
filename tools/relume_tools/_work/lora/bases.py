"""Finds the base weight that an adapter belongs to."""

from collections.abc import Iterable
from typing import Any

from relume import ContractError
from relume.plugin import Keys
from relume_tools._state.names import Segments, label, segments
from relume_tools._state.trees import flatten, is_array
from relume_tools._work.lora.pairs import Pair, find_pairs, is_adapter
from relume_tools._work.lora.wrappers import inside_model, plain


class Bases:
    """The paths of the base weights by name, and for PEFT by each ending too. It never changes."""

    def __init__(self, paths: Iterable[Keys], *, peft: bool) -> None:
        self._exact: dict[Segments, list[Keys]] = {}
        self._endings: dict[Segments, list[Keys]] = {}
        for keys in paths:
            path = plain(segments(keys)) if peft else segments(keys)
            self._exact.setdefault(path, []).append(keys)
            if peft:
                for start in range(len(path)):
                    self._endings.setdefault(path[start:], []).append(keys)

    def find(self, path: Segments, within_model: Segments = ()) -> Keys | None:
        """Find a weight by its path, or else by its name within a model that may be anywhere."""
        found = (
            self._exact.get(path)
            or self._endings.get(within_model)
            # Some published files lack the first segment, as `h.0` stands for `transformer.h.0`.
            or (self._exact.get(within_model[1:]) if len(within_model) > 2 else None)
        )
        if found and len(found) > 1:
            raise ContractError(
                f"{'/'.join(path)} could be any of {', '.join(map(label, found))}; "
                "give only the item that holds the base weights"
            )
        return found[0] if found else None

    def of(self, pair: Pair, *, anywhere: bool = False) -> Keys:
        """Give a pair's base weight. With `anywhere`, PEFT's model may be under any prefix."""
        within_model = (*inside_model(pair.module), "weight") if anywhere and pair.is_peft else ()
        matches = [self.find(path, within_model) for path in pair.bases()]
        found = [keys for keys in matches if keys]
        if not found:
            tried = " or ".join("/".join(path) for path in pair.bases() if path)
            raise ContractError(f"{label(pair.a)} has no base weight: there is no {tried}")
        if len(found) > 1 and not (pair.in_einsum or pair.style == "nnx"):
            raise ContractError(f"{label(pair.a)} could adapt {' or '.join(map(label, found))}")
        return found[0]


def base_weights(values: dict[Keys, Any], pairs: list[Pair]) -> Bases:
    paths = [keys for keys, value in values.items() if is_array(value) and not is_adapter(keys)]
    return Bases(paths, peft=any(pair.is_peft for pair in pairs))


def check_bases(tree: Any) -> None:
    """Refuse a tree in which an adapter has no base weight, or could have several."""
    values = dict(flatten(tree))
    pairs = find_pairs(values)
    bases = base_weights(values, pairs)
    for pair in pairs:
        bases.of(pair)
