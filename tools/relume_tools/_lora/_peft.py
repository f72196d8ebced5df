"""PEFT's style: `lora_A` is (rank, inputs), `lora_B` is (outputs, rank), and alpha scales them."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from relume import ContractError, CorruptError, Leaf, NotFoundError, UnsupportedError
from relume.plugin import Location
from relume_tools._lora._pairs import Pair, inside_model
from relume_tools._lora._update import Update
from relume_tools._terminal import brief

CONFIG_FILE = "adapter_config.json"
_HARMLESS = {
    *("auto_mapping", "base_model_name_or_path", "bias", "corda_config", "ensure_weight_tying"),
    *("eva_config", "exclude_modules", "inference_mode", "layers_pattern", "layers_to_transform"),
    *("loftq_config", "lora_dropout", "lora_ga_config", "megatron_core", "modules_to_save"),
    *("peft_version", "qalora_group_size", "revision", "runtime_config", "target_modules"),
    "task_type",
}
"""Settings that do not change what an adapter adds. Any other that is set is a variant."""
_KEEP_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal")
"""The values of `init_lora_weights` that leave the base weights as they were."""


class Settings(msgspec.Struct):
    lora_alpha: float
    peft_type: str | None = None
    r: float | None = None
    use_rslora: bool | None = None
    fan_in_fan_out: bool | None = None
    alpha_pattern: dict[str, float] | None = None
    rank_pattern: dict[str, float] | None = None
    init_lora_weights: bool | str | None = None


def read_settings(config: Any) -> Settings:
    """Read a `LoraConfig`, its dict, its JSON file, or the folder of that file."""
    where = "the LoRA config"
    if isinstance(config, str | os.PathLike):
        location = Location(config)
        location = location / CONFIG_FILE if location.names else location
        if location.size() is None:
            raise NotFoundError(f"there is no LoRA config at {location}")
        try:
            where, config = str(location), json.loads(location.read())
        except (ValueError, RecursionError) as error:
            raise CorruptError(f"{location} is not valid JSON: {error}") from error
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, Mapping):
        raise ContractError(f"{where} should be a mapping, and is a {type(config).__name__}")
    kind = getattr(config.get("peft_type"), "value", config.get("peft_type")) or "LORA"
    if kind != "LORA":
        raise UnsupportedError(f"{where} is for {brief(kind)}; only plain LoRA can be fused")
    for name, value in config.items():
        if value and name not in _HARMLESS and name not in Settings.__struct_fields__:
            raise UnsupportedError(
                f"{where} sets {name}={brief(value)}, a variant of LoRA that cannot be fused "
                "here; use peft's merge_and_unload"
            )
    try:
        settings = msgspec.convert({**config, "peft_type": kind}, Settings)
        for pattern in [*(settings.alpha_pattern or ()), *(settings.rank_pattern or ())]:
            re.compile(pattern)
    except (msgspec.ValidationError, re.error) as error:
        raise ContractError(f"{where} is not a LoRA config: {error}") from error
    if not all(map(math.isfinite, [settings.lora_alpha, *(settings.alpha_pattern or {}).values()])):
        raise ContractError(f"{where} has an alpha that is not a finite number")
    return settings


def check_base_is_original(settings: Settings) -> None:
    if settings.init_lora_weights not in _KEEP_THE_BASE:
        raise UnsupportedError(
            f"init_lora_weights={settings.init_lora_weights!r} changed the base weights, so these "
            "adapters do not fit the original ones; fuse a checkpoint of the whole live model"
        )


@dataclass
class Layer:
    pair: Pair
    base: Leaf
    a: Leaf
    b: Leaf

    def layouts(self) -> set[bool]:
        """Give the values of `fan_in_fan_out` that the shapes allow."""
        a, b = self.a.shape, self.b.shape
        found = set()
        if len(a) == len(b) >= 2 and a[0] == b[1] > 0 and set(b[2:]) <= {1}:
            if self.pair.style == "linear" and self.base.shape == (b[0], *a[1:]):
                found.add(False)
            if len(a) == 2 and self.base.shape == (a[1], b[0]):
                found.add(True)
        if not found:
            raise ContractError(
                f"{self.a.path} {list(a)} and {self.b.path} {list(b)} do not make "
                f"{self.base.path} {list(self.base.shape)}; is this the base they were trained on?"
            )
        return found

    def scale(self, settings: Settings) -> float:
        name, rank = ".".join(inside_model(self.pair.module)), self.a.shape[0]

        def setting(patterns: Mapping[str, Any] | None, default: Any) -> Any:
            found = (v for k, v in (patterns or {}).items() if re.match(rf"(.*\.)?({k})$", name))
            return next(found, default)

        if (expected := setting(settings.rank_pattern, settings.r)) not in (None, rank):
            raise ContractError(
                f"{self.a.path} has rank {rank}, and the config says {expected:g}; "
                "give the config that these adapters were trained with"
            )
        alpha: float = setting(settings.alpha_pattern, settings.lora_alpha)
        return alpha / (math.sqrt(rank) if settings.use_rslora else rank)


def _square_layout(layers: list[Layer], flag: bool | None, square: Layer) -> bool:
    """PEFT sets the flag anew for each layer that it wraps, so a config tells only of the last."""
    linear = [layer for layer in layers if layer.pair.style == "linear" and len(layer.a.shape) == 2]
    body = [layer for layer in linear if layer.pair.module[-1:] != ("lm_head",)]
    seen = {layout for layer in body if len(layer.layouts()) == 1 for layout in layer.layouts()}
    if len(body) < len(linear):
        flag = next(iter(seen), None)
    if flag is None or not seen <= {flag}:
        raise ContractError(
            f"{square.base.path} is square, and nothing says which way round it is stored; give "
            "fan_in_fan_out (true for GPT-2's Conv1D, false for nn.Linear) as an option"
        )
    return flag


def peft_updates(
    layers: list[Layer], settings: Settings, fan_in_fan_out: bool | None
) -> list[Update]:
    updates = []
    for layer in layers:
        if len(layouts := layer.layouts()) == 2:
            if fan_in_fan_out is None:
                fan_in_fan_out = _square_layout(layers, settings.fan_in_fan_out, layer)
            layouts = {fan_in_fan_out}

        def arrange(product: Any, flip: bool = True in layouts, base: Leaf = layer.base) -> Any:
            return product.T if flip else product.reshape(base.shape)

        updates.append(Update(layer.base, layer.b, layer.a, arrange, layer.scale(settings), 1))
    return updates
