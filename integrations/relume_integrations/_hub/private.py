"""All use of what is private in the loading code of transformers."""

import re
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

import torch
import transformers

from relume import ContractError

Tensors = Mapping[str, torch.Tensor]

_HAS_TABLES = not transformers.__version__.startswith("4.")
_FORMER_BUFFERS = ("rotary_emb.inv_freq", "position_ids")
"""Older releases saved these."""


def as_loaded(model: Any, live: Tensors, saved: Tensors) -> tuple[Tensors, dict[str, str]]:
    """Rename and join a file's tensors as `from_pretrained` does.

    It also gives those that the model has no place for, each with the name that it would have had.
    """
    renamed, strays, converters = {}, {}, {}
    for name, target, pattern, converter in _renamings(model, live, saved):
        if target not in live:
            strays[name] = target
        elif converter is None:
            if target in renamed:
                raise ContractError(f"{name!r} and another saved weight are both {target}")
            renamed[target] = saved[name]
        else:
            if target not in converters:
                converters[target] = deepcopy(converter)
            converters[target].add_tensor(target, name, pattern, saved[name])
    for target, converter in converters.items():
        try:
            made = converter.convert(target, model=model, config=model.config)
        except (RuntimeError, ValueError, LookupError) as error:
            raise ContractError(
                f"the saved parts of {target} do not fit together: {error}; build the model from "
                "the config that was saved with them"
            ) from error
        renamed |= {key: part[0] if isinstance(part, list) else part for key, part in made.items()}
    return renamed, strays


def _renamings(
    model: Any, live: Tensors, names: Iterable[str]
) -> Iterable[tuple[str, str, Any, Any]]:
    """Give each saved name with its target, and the pattern and converter that take it, if any."""
    prefix = model.base_model_prefix
    if not _HAS_TABLES:
        for name in names:
            spellings = (name, f"{prefix}.{name}", name.removeprefix(f"{prefix}."))
            yield name, next((each for each in spellings if each in live), name), None, None
        return
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    table = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [row for row in table if isinstance(row, loading.WeightRenaming)]
    converters = [row for row in table if isinstance(row, loading.WeightConverter)]
    by_pattern = {pattern: row for row in converters for pattern in row.source_patterns}
    # The order puts expert 2 before expert 10.
    for name in sorted(names, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, prefix, live)
        if target not in live and name in live:
            target, pattern = name, None
        yield name, target, pattern, by_pattern.get(pattern)


def as_saved(model: Any, live: Tensors) -> Tensors:
    """Rename and divide a model's tensors as `save_pretrained` does."""
    if not _HAS_TABLES:
        return live
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, dict(live)))


def ties(model: Any) -> dict[str, str]:
    """For each weight that the config ties to another, give that other's name."""
    if _HAS_TABLES:
        return dict(getattr(model, "all_tied_weights_keys", None) or {})
    names = {id(module): f"{name}.weight" for name, module in model.named_modules()}
    head = model.get_output_embeddings() if model.config.tie_word_embeddings else None
    return {names[id(head)]: names[id(model.get_input_embeddings())]} if id(head) in names else {}


def is_needless(model: Any, name: str) -> bool:
    """Say whether the class passes over a saved tensor that it has no place for."""
    patterns = _patterns(model, "_keys_to_ignore_on_load_unexpected")
    return name.endswith(_FORMER_BUFFERS) or any(re.search(each, name) for each in patterns)


def may_be_absent(model: Any, name: str) -> bool:
    patterns = _patterns(model, "_keys_to_ignore_on_load_missing")
    is_unsaved = name in _patterns(model, "_keys_to_ignore_on_save")
    return is_unsaved or any(re.search(each, name) for each in patterns)


def _patterns(model: Any, attribute: str) -> Iterable[str]:
    return getattr(model, attribute, None) or ()


def initialise(model: Any, module: torch.nn.Module) -> None:
    """Run the code with which a model gives one of its modules its first values."""
    model._init_weights(module)
