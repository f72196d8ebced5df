"""Reads adapters' names: which two leaves are a pair, and which weight the pair belongs to."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from relume import ContractError
from relume.plugin import Keys
from relume_tools._trees import Segments, flatten, is_array, label, segments

_EINSUM_WRAPPER = "_LoRAEinsum_"
_PEFT_HALF = re.compile(r"lora_(embedding_)?([AB])")
_PEFT_OTHER = re.compile(r"lora_(E|[ab]|up|down|magnitude_vector)|modules_to_save")
_PEFT_ROOT = ("base_model", "model")


@dataclass
class Pair:
    module: Segments
    style: Literal["flax", "linear", "embedding"]
    name: str | None
    """Which of a live PEFT model's adapters this is."""
    a: Keys
    b: Keys

    @property
    def in_einsum(self) -> bool:
        return any(part.startswith(_EINSUM_WRAPPER) for part in self.module[-1:])

    def bases(self) -> list[Segments]:
        """Give the paths that the base weight may have, the likeliest first."""
        if self.style != "flax":
            return [(*plain(self.module), "weight")]
        if self.in_einsum:
            parent, name = self.module[:-1], self.module[-1].removeprefix(_EINSUM_WRAPPER)
            return [(*parent, name), (*parent, name, "w"), (*parent, "w")]
        return [(*self.module, "w"), (*self.module, "kernel"), self.module]


def is_adapter(keys: Keys) -> bool:
    path = segments(keys)
    peft = any(_PEFT_HALF.fullmatch(part) or _PEFT_OTHER.fullmatch(part) for part in path)
    return peft or path[-2:-1] == ("lora",)


def _half(path: Segments) -> tuple[tuple[Any, ...], str] | None:
    if path[-2:] in (("lora", "a"), ("lora", "b")):
        return (path[:-2], "flax", None), path[-1]
    for index in range(max(len(path) - 3, 0), len(path)):
        if match := _PEFT_HALF.fullmatch(path[index]):
            tail = path[index + 1 :]
            if not match[1] and tail[-1:] != ("weight",):
                return None
            name = (tail if match[1] else tail[:-1]) or (None,)
            return (path[:index], "embedding" if match[1] else "linear", name[0]), match[2].lower()
    return None


def find_pairs(values: dict[Keys, Any]) -> list[Pair]:
    halves: dict[tuple[Any, ...], dict[str, Keys]] = {}
    for keys, value in values.items():
        if not is_array(value) or not (found := _half(segments(keys))):
            continue
        if (other := halves.setdefault(found[0], {}).setdefault(found[1], keys)) != keys:
            raise ContractError(f"{label(other)} and {label(keys)} are the same adapter")
    for pair in halves.values():
        if len(pair) == 1:
            ((half, keys),) = pair.items()
            missing = "second" if half == "a" else "first"
            raise ContractError(f"{label(keys)} is half a pair: its {missing} factor is missing")
    return [Pair(*identity, pair["a"], pair["b"]) for identity, pair in halves.items()]  # type: ignore[call-arg]


def _root_end(path: Segments) -> int:
    starts = [i for i in range(len(path) - 1) if path[i : i + 2] == _PEFT_ROOT]
    return starts[0] + 2 if starts else 0


def wrapping(path: Segments) -> set[int]:
    """Give the places of the segments that PEFT's wrappers added to a name."""
    end = _root_end(path)
    added = {end - 2, end - 1} if end else set()
    for index, part in enumerate(path):
        if part in ("base_layer", "original_module"):
            added.add(index)
        elif part == "modules_to_save":
            added |= {index, index + 1}
    return added


def plain(path: Segments) -> Segments:
    """Give the name that a weight had before PEFT wrapped its model."""
    added = wrapping(path)
    return tuple(part for index, part in enumerate(path) if index not in added)


def inside_model(path: Segments) -> Segments:
    """Give a weight's plain name within the model that PEFT wrapped."""
    return plain(path[_root_end(path) :])


class Bases:
    """The base weights by name."""

    def __init__(self, paths: Iterable[Keys], *, peft: bool) -> None:
        self._exact: dict[Segments, list[Keys]] = {}
        self._endings: dict[Segments, list[Keys]] = {}
        for keys in paths:
            path = plain(segments(keys)) if peft else segments(keys)
            self._exact.setdefault(path, []).append(keys)
            for start in range(len(path) * peft):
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
        name = (*inside_model(pair.module), "weight") if anywhere and pair.style != "flax" else ()
        found = [keys for path in pair.bases() if (keys := self.find(path, name))]
        if not found:
            tried = " or ".join("/".join(path) for path in pair.bases() if path)
            raise ContractError(f"{label(pair.a)} has no base weight: there is no {tried}")
        if len(found) > 1 and not pair.in_einsum:
            raise ContractError(f"{label(pair.a)} could adapt {' or '.join(map(label, found))}")
        return found[0]


def base_weights(values: dict[Keys, Any], pairs: list[Pair]) -> Bases:
    paths = [keys for keys, value in values.items() if is_array(value) and not is_adapter(keys)]
    return Bases(paths, peft=any(pair.style != "flax" for pair in pairs))


def check_bases(tree: Any) -> None:
    pairs = find_pairs(values := dict(flatten(tree)))
    bases = base_weights(values, pairs)
    for pair in pairs:
        bases.of(pair)
