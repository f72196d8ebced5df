"""Keras's `enable_lora`: the weight gains `a @ b`, times the layer's alpha over the rank."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from relume import ContractError, Leaf
from relume.plugin import Keys
from relume_tools._state.names import Segments, segments
from relume_tools._state.trees import children
from relume_tools._state.wording import brief, listed
from relume_tools._work.lora.update import Update, misfit

_ALPHA = "lora_alpha"


def keras_update(base: Leaf, a: Leaf, b: Leaf, *, scale: Callable[[int], float]) -> Update:
    is_pair = len(b.shape) == 2 and a.shape[-1:] == b.shape[:1]
    if not is_pair or a.shape[:-1] + b.shape[1:] != base.shape:
        raise misfit(base, a, b)
    # It was `enable_lora` that froze the weight, and the plain model must take it.
    unfrozen = replace(base, trainable=None)
    return Update(unfrozen, a, b, lambda product: product, scale=scale(b.shape[0]))


def noted_alphas(node: Any, keys: Keys = ()) -> dict[Segments, float]:
    """Give the alphas that a save of a model has noted, by layer."""
    found = {}
    settings = (getattr(node, "notes", None) or {}).get("settings")
    for path, text in settings.items() if isinstance(settings, dict) else ():
        *layer, name = segments([*keys, path.replace('"', "")])
        if name == _ALPHA:
            try:
                found[tuple(layer)] = float(text)
            except (TypeError, ValueError):
                raise ContractError(f"the {_ALPHA} {brief(text)} is no number") from None
    for key, child in children(node).items():
        found |= noted_alphas(child, (*keys, key))
    return found


def warn_of_unknown_alphas(layers: list[Segments]) -> None:
    if layers:
        warnings.warn(
            f"nothing says what {_ALPHA} {listed(['/'.join(layer) for layer in layers])} had, so "
            "it is taken to be the rank, as Keras's default is; give it with --alpha or config=",
            stacklevel=2,
        )
