"""Picks PEFT's adapters out of a live model's weights, under the names that it saves them with."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from relume import ContractError, Leaf, UnsupportedError
from relume_tools._state.wording import brief, listed
from relume_tools._work.export.attachments import ADAPTER_CONFIG, Attachments

_FILE = "adapter_model.safetensors"
_ROOT = "base_model.model."
_METHODS = ("LORA", "IA3", "LOHA", "LOKR")
_PART = re.compile(
    r"(?P<layer>.*\.)?(?P<part>lora_(embedding_)?[AB]|lora_magnitude_vector|ia3_l|(hada|lokr)_\w+"
    r"|modules_to_save|trainable_tokens_delta)\.(?!weight$|bias$)(?P<adapter>[^.]+)(?P<rest>.*)"
)
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
"""These move even in a frozen base."""


def adapter_names(weights: Mapping[str, Leaf]) -> list[str]:
    return sorted({match["adapter"] for name in weights if (match := _PART.fullmatch(name))})


def adapter_files(
    weights: Mapping[str, Leaf], attachments: Attachments
) -> dict[str, dict[str, Leaf]]:
    """Give each file's weights. As in PEFT, an adapter beside the default one has a sub-folder."""
    _require_known_method(attachments.settings(ADAPTER_CONFIG))
    names, files = adapter_names(weights), {}
    for name in names:
        folder = "" if name == "default" or len(names) == 1 else f"{name}/"
        if folder + ADAPTER_CONFIG in attachments.files:
            config = attachments.settings(folder + ADAPTER_CONFIG)
            _require_known_method(config)
            files[folder + _FILE] = _weights_of(name, weights, config)
        else:
            warnings.warn(
                f"the adapter {name!r} is left out, for want of {folder}{ADAPTER_CONFIG}",
                stacklevel=2,
            )
    if _FILE not in files:
        raise ContractError(
            f"{ADAPTER_CONFIG} is for one adapter, and the weights have "
            f"{listed(names) or 'none'}; choose the model with --item"
        )
    return files


def _require_known_method(config: Mapping[str, Any]) -> None:
    if (method := config.get("peft_type")) not in _METHODS:
        raise UnsupportedError(
            f"{ADAPTER_CONFIG} is for {brief(method)}, and relume knows {listed(_METHODS)}; "
            "restore the model, and call its save_pretrained"
        )


def _weights_of(
    adapter: str, weights: Mapping[str, Leaf], config: Mapping[str, Any]
) -> dict[str, Leaf]:
    chosen = {}
    for name, leaf in weights.items():
        if match := _PART.fullmatch(name):
            if match["adapter"] == adapter:
                _require_rank(match, leaf, config)
                chosen[_saved_name(match)] = leaf
        elif "original_module." not in name and _has_trained(name, leaf, config):
            chosen[name] = leaf
    if omitted := [leaf.path for leaf in chosen.values() if leaf.omitted]:
        raise ContractError(
            f"{listed(omitted)} belong to the adapter {adapter!r}, and were omitted from the "
            "checkpoint; restore it onto its base and save that"
        )
    # A model that was given its adapter in place has no `PeftModel` around it.
    return {_ROOT + name.removeprefix(_ROOT): leaf for name, leaf in chosen.items()}


def _saved_name(match: re.Match[str]) -> str:
    layer, part, rest = match["layer"] or "", match["part"], match["rest"]
    if part == "modules_to_save":
        return layer + rest.removeprefix(".")
    return layer + part + ("" if part == "lora_magnitude_vector" else rest)


def _require_rank(match: re.Match[str], leaf: Leaf, config: Mapping[str, Any]) -> None:
    is_plain = not config.get("rank_pattern") and not config.get("target_parameters")
    rank = config.get("r")
    if is_plain and match["part"] == "lora_A" and rank is not None and leaf.shape[:1] != (rank,):
        raise ContractError(
            f"{leaf.path} is {list(leaf.shape)}, and {ADAPTER_CONFIG} says r={brief(rank)}; give "
            "the config that these adapters were trained with"
        )


def _has_trained(name: str, leaf: Leaf, config: Mapping[str, Any]) -> bool:
    """Say whether a weight of the base goes with the adapter. Other tools' files have no flags."""
    if leaf.trainable is None and name.endswith(".bias"):
        bias = config.get("bias")
        return bias == "all" or (bias == "lora_only" and name.endswith(".base_layer.bias"))
    return bool(leaf.trainable) or name.endswith(_STATISTICS)
