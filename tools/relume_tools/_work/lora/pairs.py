"""Reads adapters' names: which two leaves are a pair, and what its base weight may be called."""

import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, cast

from relume import ContractError
from relume.plugin import Keys
from relume_tools._state.names import Segments, label, segments
from relume_tools._state.trees import is_array
from relume_tools._work.lora.wrappers import NNX_WRAPPER, plain

_BOX = ("value",)
"""Orbax keeps an NNX variable's array under this key."""
_EINSUM_WRAPPER = "_LoRAEinsum_"
_PEFT_HALF = re.compile(r"lora_(?P<embedding>embedding_)?(?P<factor>[AB])")
_NNX_OR_KERAS_HALF = re.compile(r"lora_((?P<weight>kernel|embeddings)_)?(?P<factor>[ab])")
_PEFT_OTHER = re.compile(r"lora_(E|up|down|magnitude_vector)|modules_to_save")


Style = Literal["flax", "nnx", "kernel", "embeddings", "linear", "embedding"]
"""The third and fourth are Keras's, by the weight that they adapt. The last two are PEFT's."""


@dataclass(frozen=True)
class Pair:
    """The paths of the two factors of one adapter, and of the layer that it adapts."""

    module: Segments
    style: Style
    name: str | None
    """Which of a live PEFT model's adapters this is."""
    a: Keys
    b: Keys

    @property
    def is_peft(self) -> bool:
        return self.style in ("linear", "embedding")

    @property
    def is_keras(self) -> bool:
        return self.style in ("kernel", "embeddings")

    @property
    def in_einsum(self) -> bool:
        return bool(self.module) and self.module[-1].startswith(_EINSUM_WRAPPER)

    def bases(self) -> list[Segments]:
        """Give the paths that the base weight may have, the likeliest first."""
        if self.is_peft:
            return [(*plain(self.module), "weight")]
        if self.is_keras:
            return [(*self.module, self.style)]
        if self.style == "nnx":
            # `LoRA` wraps its layer, and `LoRALinear` is one that holds a `LoRA`.
            layers = [(*self.module, NNX_WRAPPER), self.module]
            if self.module[-1:] == ("lora",):
                layers.append(self.module[:-1])
            box = _BOX if segments(self.a)[-1:] == _BOX else ()
            return [(*layer, "kernel", *box) for layer in layers]
        if self.in_einsum:
            parent, name = self.module[:-1], self.module[-1].removeprefix(_EINSUM_WRAPPER)
            return [(*parent, name), (*parent, name, "w"), (*parent, "w")]
        return [(*self.module, "w"), (*self.module, "kernel"), self.module]


def is_adapter(keys: Keys) -> bool:
    path = segments(keys)
    patterns = (_PEFT_HALF, _PEFT_OTHER, _NNX_OR_KERAS_HALF)
    is_named = any(pattern.fullmatch(part) for part in path for pattern in patterns)
    return is_named or path[-2:-1] == ("lora",)


class _Adapter(NamedTuple):
    """What the paths of an adapter's two factors have in common."""

    module: Segments
    style: Style
    name: str | None


def _parse_factor(path: Segments) -> tuple[_Adapter, str] | None:
    """Give the adapter that a path is a factor of, and which: "a" or "b".

    The forms are `X/lora/a`, `X/lora_a`, `X/lora_kernel_a`, `X/lora_embeddings_a`,
    `X.lora_A[.NAME].weight` and `X.lora_embedding_A[.NAME]`.
    """
    if path[-2:] in (("lora", "a"), ("lora", "b")):
        return _Adapter(path[:-2], "flax", None), path[-1]
    unboxed = path[:-1] if path[-1:] == _BOX else path
    if unboxed and (half := _NNX_OR_KERAS_HALF.fullmatch(unboxed[-1])):
        return _Adapter(unboxed[:-1], cast(Style, half["weight"] or "nnx"), None), half["factor"]
    for index in range(max(len(path) - 3, 0), len(path)):
        match = _PEFT_HALF.fullmatch(path[index])
        if not match:
            continue
        tail = path[index + 1 :]
        style: Style = "embedding" if match["embedding"] else "linear"
        if style == "linear":
            if tail[-1:] != ("weight",):
                return None
            tail = tail[:-1]
        name = tail[0] if tail else None
        return _Adapter(path[:index], style, name), match["factor"].lower()
    return None


def find_pairs(values: dict[Keys, Any]) -> list[Pair]:
    """Find the adapters among a tree's flattened values. Half a pair is an error."""
    adapters: dict[_Adapter, dict[str, Keys]] = {}
    for keys, value in values.items():
        parsed = _parse_factor(segments(keys)) if is_array(value) else None
        if parsed is None:
            continue
        adapter, factor = parsed
        factors = adapters.setdefault(adapter, {})
        if factor in factors:
            raise ContractError(f"{label(factors[factor])} and {label(keys)} are the same adapter")
        factors[factor] = keys
    pairs = []
    for (module, style, name), factors in adapters.items():
        if len(factors) == 1:
            ((factor, keys),) = factors.items()
            other = "second" if factor == "a" else "first"
            raise ContractError(f"{label(keys)} is half a pair: its {other} factor is missing")
        pairs.append(Pair(module, style, name, a=factors["a"], b=factors["b"]))
    return pairs
