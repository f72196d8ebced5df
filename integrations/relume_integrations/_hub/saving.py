"""Gives a model's saved weights the names and shapes that `save_pretrained` would."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import transformers

from relume import ContractError, Leaf, Source
from relume_integrations._hub import private
from relume_integrations._hub.loading import has_live_layout
from relume_integrations._hub.tracing import Tracing, first_leaf_of, source_of, stand_in
from relume_integrations._hub.twins import tensors_of

_SHOWN = 5


def hub_weights(
    class_name: str, config: Mapping[str, Any], weights: Mapping[str, Leaf]
) -> dict[str, tuple[Source, Leaf]] | None:
    """Give each tensor's source and a leaf like it, or None if transformers has no such class.

    Tied names must be one `Leaf`.
    """
    kind = getattr(transformers, class_name, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        return None
    model = _empty_model(kind, config)
    ties = private.ties(model)
    weights = {
        name: leaf for name, leaf in weights.items() if weights.get(ties.get(name, "")) is not leaf
    }
    stand_ins = {name: stand_in(leaf) for name, leaf in weights.items()}
    live = tensors_of(model)
    tensors: private.Tensors = stand_ins
    if has_live_layout(live, weights, ties):
        _require_fit(model, live, stand_ins, {name: name for name in weights if name not in live})
        with Tracing():
            tensors = private.as_saved(model, stand_ins)
    else:
        _require_fit(model, live, *private.as_loaded(model, live, stand_ins))
    # Where the Hub's form takes arithmetic, the live one stays. transformers reads that too.
    if not all(map(source_of, tensors.values())):
        tensors = stand_ins
    return {
        name: (source, replace(first_leaf_of(tensor), shape=tuple(tensor.shape)))
        for name, tensor in tensors.items()
        if (source := source_of(tensor))
    }


def _empty_model(kind: Any, config: Mapping[str, Any]) -> Any:
    """Any attention but the eager one may be a kernel on the Hub, which would be fetched."""
    try:
        if config.get("model_type") != kind.config_class.model_type:
            raise ValueError(f"its model_type is {config.get('model_type')!a}")
        with torch.device("meta"):
            settings = kind.config_class.from_dict(
                _without_implementations(config), attn_implementation="eager"
            )
            return kind(settings)
    except Exception as error:
        raise ContractError(f"config.json does not describe a {kind.__name__}: {error}") from error


def _without_implementations(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_implementations(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if "_implementation" not in key
    }


def _require_fit(
    model: Any, live: private.Tensors, found: private.Tensors, strays: Mapping[str, str]
) -> None:
    """`from_pretrained` would give a missing weight random values, and pass over a stray one."""
    ties = private.ties(model)
    tied = {*ties, *(other for name, other in ties.items() if name in found)}
    problems = []
    for name, tensor in live.items():
        if name not in found:
            if name not in tied and not private.may_be_absent(model, name):
                problems.append(f"{name} is missing")
        elif (shape := found[name].shape) != tensor.shape:
            problems.append(f"{name} is {list(shape)}, and should be {list(tensor.shape)}")
    problems += [
        f"{name!a} has no place"
        for name, to in strays.items()
        if not private.is_needless(model, to)
    ]
    if problems:
        more = f", and {len(problems) - _SHOWN} more" if len(problems) > _SHOWN else ""
        raise ContractError(
            f"the weights do not fit the {type(model).__name__} of config.json: "
            f"{'; '.join(problems[:_SHOWN])}{more}; give the model's own config with --files, or "
            "choose the model with --item"
        )
