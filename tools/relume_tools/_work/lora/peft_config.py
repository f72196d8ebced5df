"""Reads a PEFT config, and refuses one that describes more than plain LoRA."""

import json
import math
import os
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from relume import ContractError, CorruptError, NotFoundError, UnsupportedError
from relume.plugin import Location
from relume_tools._state.wording import brief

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


class Settings(msgspec.Struct, frozen=True):
    """The fields of a `LoraConfig` that bear on fusing, under PEFT's names."""

    lora_alpha: float
    peft_type: str | None = None
    r: float | None = None
    use_rslora: bool | None = None
    fan_in_fan_out: bool | None = None
    alpha_pattern: dict[str, float] | None = None
    rank_pattern: dict[str, float] | None = None
    init_lora_weights: bool | str | None = None

    def scale(self, layer: str, factor: str, rank: int) -> float:
        """Give the scale for a layer's dotted name. `factor` is a path, for a message."""

        def setting(patterns: Mapping[str, Any] | None, default: Any) -> Any:
            for pattern, value in (patterns or {}).items():
                if re.match(rf"(.*\.)?({pattern})$", layer):
                    return value
            return default

        expected = setting(self.rank_pattern, self.r)
        if expected is not None and expected != rank:
            raise ContractError(
                f"{factor} has rank {rank}, and the config says {expected:g}; "
                "give the config that these adapters were trained with"
            )
        alpha: float = setting(self.alpha_pattern, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank) if rank else 0


def _read_json(location: Location) -> Any:
    if location.size() is None:
        raise NotFoundError(f"there is no LoRA config at {location}")
    try:
        return json.loads(location.read())
    except (ValueError, RecursionError) as error:
        raise CorruptError(f"{location} is not valid JSON: {error}") from error


def read_settings(config: Any) -> Settings:
    """Read a `LoraConfig`, its dict, its JSON file, or the folder of that file."""
    where = "the LoRA config"
    if isinstance(config, str | os.PathLike):
        given = Location(config)
        file = given / CONFIG_FILE if given.names else given
        where, config = str(file), _read_json(file)
    elif hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise ContractError(f"{where} should be a mapping, and is a {type(config).__name__}")
    peft_type = config.get("peft_type")  # An enum in a live config, and text in a file.
    kind = getattr(peft_type, "value", peft_type) or "LORA"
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
    alphas = [settings.lora_alpha, *(settings.alpha_pattern or {}).values()]
    if not all(map(math.isfinite, alphas)):
        raise ContractError(f"{where} has an alpha that is not a finite number")
    return settings


def check_base_is_original(settings: Settings) -> None:
    if settings.init_lora_weights not in _KEEP_THE_BASE:
        raise UnsupportedError(
            f"init_lora_weights={settings.init_lora_weights!r} changed the base weights, so these "
            "adapters do not fit the original ones; fuse a checkpoint of the whole live model"
        )
