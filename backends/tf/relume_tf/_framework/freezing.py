"""Freezes and unfreezes a model's variables as they were saved.

Keras has a flag on each layer as well as on each variable. A frozen layer hides its variables, and
may compute differently, as BatchNormalization does. So a checkpoint notes which layers were frozen.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from relume.plugin import Fields, Keys, spell
from relume_tf import _private
from relume_tf._framework.kinds import Kind, is_from
from relume_tf._framework.structure import Part

FROZEN_LAYERS = "frozen_layers"
"""The key, in a model's notes, of the paths of its frozen layers."""


def frozen_layers(parts: list[Part]) -> list[str]:
    layers = [part for part in parts if part.kind is Kind.LAYER]
    return [spell(layer.keys) for layer in layers if not layer.value.trainable]


class Freezer:
    """The layers of one target, and which of them the checkpoint says were frozen."""

    def __init__(self, parts: list[Part], saved: object) -> None:
        self._layers = {part.keys: part.value for part in parts if part.kind is Kind.LAYER}
        noted = (saved.notes or {}).get(FROZEN_LAYERS) if isinstance(saved, Fields) else None
        self._were_frozen = None if noted is None else set(noted)

    def setter(self, keys: Keys, variable: Any) -> Callable[[bool], None] | None:
        """Give an `Array.set_trainable` for a layer's parameter, or None if it cannot be had."""
        paths = [keys[:depth] for depth in range(len(keys)) if keys[:depth] in self._layers]
        # A `tf.Variable` has no flag that can be set, so in tf_keras the layers alone decide.
        has_flag = is_from(variable, "keras")
        if not paths or not (has_flag or self._were_frozen is not None):
            return None
        return partial(self._set, variable, paths)

    def _set(self, variable: Any, paths: list[Keys], trains: bool) -> None:
        if is_from(variable, "keras"):
            variable.trainable = trains
        for path in paths:
            layer = self._layers[path]
            if self._were_frozen is not None:
                layer_trains = spell(path) not in self._were_frozen
            else:
                layer_trains = any(weight.trainable for weight in layer.weights)
            _private.set_own_trainable(layer, layer_trains)
        _private.recompile_flags(self._layers[paths[0]])
