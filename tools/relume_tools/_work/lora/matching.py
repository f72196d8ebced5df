"""Finds the weight of each pair, and what the pair adds to it in its own style."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from relume import ContractError, Leaf
from relume.plugin import Keys
from relume_tools._state.arrays import as_leaf
from relume_tools._state.names import Segments, label, segments
from relume_tools._work.lora.bases import Bases
from relume_tools._work.lora.flax import Order, Orders, flax_update
from relume_tools._work.lora.keras import keras_update, warn_of_unknown_alphas
from relume_tools._work.lora.pairs import Pair
from relume_tools._work.lora.peft import Layer, peft_updates
from relume_tools._work.lora.peft_config import Settings, check_base_is_original
from relume_tools._work.lora.update import Update


@dataclass(frozen=True)
class Scales:
    """What is known of the alphas: from the caller's config, or else from a save of the model."""

    settings: Settings | None
    noted: dict[Segments, float]

    def of(self, pair: Pair, rank: int) -> float:
        """Give the scale of a pair that is not PEFT's."""
        noted = self.noted.get(pair.module) if pair.is_keras else None
        own = 1 if noted is None or not rank else noted / rank
        if self.settings is None:
            return own
        given = self.settings.scale(".".join(pair.module), label(pair.a), rank)
        if noted is not None and given != own:
            raise ContractError(
                f"{label(pair.a)} was trained with lora_alpha={noted:g}, and the alpha that is "
                "given makes another scale; leave it out"
            )
        return given


def match_layers(
    pairs: list[Pair],
    bases: Bases,
    *,
    weights: dict[Keys, Any],
    factors: dict[Keys, Any],
    anywhere: bool,
) -> dict[Keys, Layer]:
    """Give each adapted layer by the path of its base weight."""

    def leaf_at(keys: Keys, values: dict[Keys, Any]) -> Leaf:
        return replace(as_leaf(values[keys], label(keys)), path=label(keys))

    layers: dict[Keys, Layer] = {}
    for pair in pairs:
        keys = bases.of(pair, anywhere=anywhere)
        if keys in layers:
            raise ContractError(f"{label(keys)} has two adapters; the second is {label(pair.a)}")
        base, a, b = leaf_at(keys, weights), leaf_at(pair.a, factors), leaf_at(pair.b, factors)
        layers[keys] = Layer(pair, base, a, b)
    return layers


def updates_of(
    layers: dict[Keys, Layer], scales: Scales, *, fan_in_fan_out: bool | None, order: Order
) -> dict[Keys, Update]:
    orders, updates = Orders(order), {}
    for keys, layer in layers.items():
        pair, leaves = layer.pair, (layer.base, layer.a, layer.b)
        scale = partial(scales.of, pair)
        if pair.is_keras:
            updates[keys] = keras_update(*leaves, scale=scale)
        elif not pair.is_peft:
            updates[keys] = flax_update(*leaves, orders, in_einsum=pair.in_einsum, scale=scale)
    orders.check_all_used()
    if scales.settings is None:
        of_keras = [layer.pair.module for layer in layers.values() if layer.pair.is_keras]
        warn_of_unknown_alphas([module for module in of_keras if module not in scales.noted])
    if of_peft := {keys: layer for keys, layer in layers.items() if layer.pair.is_peft}:
        return updates | _peft_updates(of_peft, scales.settings, fan_in_fan_out)
    if fan_in_fan_out is not None:
        raise ContractError(
            "fan_in_fan_out is for PEFT's adapters, and there are none; for Flax's, give an order"
        )
    return updates


def _peft_updates(
    layers: dict[Keys, Layer], settings: Settings | None, fan_in_fan_out: bool | None
) -> dict[Keys, Update]:
    if settings is None:
        raise ContractError(
            "a checkpoint does not record PEFT's alpha; give the config that the adapters "
            "were trained with (config=, --config or --alpha)"
        )
    is_live_model = all("base_layer" in segments(keys) for keys in layers)
    if not is_live_model:
        check_base_is_original(settings)
    updates = peft_updates(list(layers.values()), settings, fan_in_fan_out)
    return dict(zip(layers, updates, strict=True))
