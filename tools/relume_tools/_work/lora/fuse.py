"""Folds adapters into the weights that they adapt."""

from contextlib import ExitStack
from copy import copy
from typing import Any

import numpy as np

from relume import ContractError, Leaf, UnsupportedError
from relume.plugin import Keys, materialise
from relume_tools._state.arrays import as_leaf, read
from relume_tools._state.names import Segments, label, segments
from relume_tools._state.trees import DROP, children, flatten, is_array, nested, rewrite
from relume_tools._work.lora.bases import base_weights
from relume_tools._work.lora.flax import Order
from relume_tools._work.lora.keras import noted_alphas
from relume_tools._work.lora.matching import Scales, match_layers, updates_of
from relume_tools._work.lora.pairs import Pair, find_pairs, is_adapter
from relume_tools._work.lora.peft_config import read_settings
from relume_tools._work.lora.replacements import find_replacements
from relume_tools._work.lora.source import Source, open_source
from relume_tools._work.lora.update import lazy_leaves
from relume_tools._work.lora.wrappers import plain_keys, without_nnx_wrappers


def fuse_lora(
    tree: Any,
    adapters: Any = None,
    *,
    config: Any = None,
    name: str | None = None,
    fan_in_fan_out: bool | None = None,
    order: Order = None,
    trust: bool = False,
) -> Any:
    """Give the base weights with each adapter's product added, and no adapters.

    The sum is computed in float32 and cast to the base weight's dtype. The inputs do not change.
    The wrappers of PEFT and NNX leave the names, so that the plain model loads the result.

    Args:
        tree: A tree of arrays, such as Flax parameters or a `state_dict()`, which gives arrays of
            the same kind. A model or a checkpoint's path gives NumPy arrays.
        adapters: The adapters, if they are not in `tree`: a tree, a checkpoint or a PEFT folder.
        config: A `LoraConfig`, the path of `adapter_config.json`, or a dict such as
            `{"lora_alpha": 32}`. By default it is the file in the folder of the adapters. Without
            one, Flax's adapters have no scale, and Keras's have the one that was saved.
        name: For PEFT: which adapter to fuse, if the model has several.
        fan_in_fan_out: For PEFT: whether square weights are (inputs, outputs), over the config.
        order: For Flax: the input and output axes of weights that several orders fit, such as
            "oio", or `{pattern: order}`.
        trust: Allow code that a checkpoint names to run.
    """
    with ExitStack() as stack:
        base = open_source(tree, stack, trust=trust)
        apart = None if adapters is None else open_source(adapters, stack, trust=trust)
        fused = fuse(
            base, apart, config=config, name=name, fan_in_fan_out=fan_in_fan_out, order=order
        )
        return fused if children(tree) else materialise(fused, read)


def fuse(
    base: Source,
    apart: Source | None = None,
    *,
    config: Any,
    name: str | None,
    fan_in_fan_out: bool | None,
    order: Order,
) -> Any:
    """Check everything, and give the fused tree. What was a lazy `Leaf` is still one.

    The adapters are in `apart`, or else in `base`. The options are those of `fuse_lora`.
    """
    if config is None:
        config = (apart or base).config
    own = dict(flatten(base.tree))
    source = own
    if apart is not None:
        _refuse_own_adapters(own)
        source = dict(flatten(apart.tree))
    every = find_pairs(source)
    _refuse_variants(source, every)
    if not every:
        raise ContractError("there are no LoRA adapters, such as lora/a, lora_a or lora_A")
    name = _choose_name(every, name)
    pairs = [pair for pair in every if pair.name in (None, name)]
    wrapping = {pair.module for pair in pairs if pair.style == "nnx"}
    has_wrappers = any(without_nnx_wrappers(keys, wrapping) != keys for keys in own)
    own, source = _unwrapped(own, source, wrapping)
    bases = base_weights(own, pairs)
    is_peft = any(pair.is_peft for pair in pairs)
    whole = find_replacements(own, source, bases, name=name, is_peft=is_peft)
    layers = match_layers(
        pairs, bases, weights=own | whole.replaced, factors=source, anywhere=apart is not None
    )
    settings = None if config is None else read_settings(config)
    scales = Scales(settings, noted_alphas((apart or base).tree))
    updates = updates_of(layers, scales, fan_in_fan_out=fan_in_fan_out, order=order)

    fused = dict(zip(updates, lazy_leaves(list(updates.values())), strict=True))
    new = {keys: _like(own[keys], leaf) for keys, leaf in (whole.replaced | fused).items()}
    if not is_peft and has_wrappers:
        kept = {keys: value for keys, value in (own | new).items() if not is_adapter(keys)}
        return nested({without_nnx_wrappers(keys, wrapping): v for keys, v in kept.items()})
    if not is_peft:
        return rewrite(
            base.tree, lambda keys, value: DROP if is_adapter(keys) else new.get(keys, value)
        )
    # A weight that the base lacks goes beside an adapted one, as the same kind of array.
    neighbour = next(iter(updates))
    for added_name, leaf in whole.added.items():
        new[(*neighbour[:-1], added_name)] = _like(own[neighbour], leaf)
    return nested(
        {plain_keys(keys): value for keys, value in (own | new).items() if not is_adapter(keys)}
    )


def _unwrapped(
    own: dict[Keys, Any], source: dict[Keys, Any], wrapping: set[Segments]
) -> tuple[dict[Keys, Any], dict[Keys, Any]]:
    """Name what an `nnx.LoRA` wraps as the plain model does. `source` may be `own` itself."""
    # One that is itself called `lora` stays for now, since `lora/kernel` would pass for an adapter.
    adapted = {module for module in wrapping if module[-1:] != ("lora",)}

    def renamed(values: dict[Keys, Any]) -> dict[Keys, Any]:
        return {
            keys if is_adapter(keys) else without_nnx_wrappers(keys, adapted): value
            for keys, value in values.items()
        }

    if not adapted:
        return own, source
    plain = renamed(own)
    return plain, plain if source is own else renamed(source)


def _refuse_own_adapters(base: dict[Keys, Any]) -> None:
    for keys in base:
        if is_adapter(keys):
            raise ContractError(
                f"the base has adapters of its own, such as {label(keys)}; split it"
            )


def _refuse_variants(values: dict[Keys, Any], pairs: list[Pair]) -> None:
    """Refuse an array in an adapted layer that is neither a factor nor the base's, as in DoRA."""
    known = {keys for pair in pairs for keys in (pair.a, pair.b)}
    modules = {pair.module for pair in pairs if pair.is_peft}
    for keys, value in values.items():
        path = segments(keys)
        if keys in known or not is_array(value) or "modules_to_save" in path:
            continue
        inside = [path[i:] for i in range(1, len(path)) if path[:i] in modules]
        beside_base = any(rest[0] not in ("base_layer", "weight", "bias") for rest in inside)
        if is_adapter(keys) or beside_base or "token_adapter" in path:
            raise UnsupportedError(
                f"{label(keys)} belongs to a variant of LoRA that cannot be fused here; "
                "use the library that trained it"
            )


def _choose_name(pairs: list[Pair], wanted: str | None) -> str | None:
    names = sorted({pair.name for pair in pairs if pair.name})
    if wanted is None and len(names) > 1:
        raise ContractError(f"there are several adapters; name one of {', '.join(names)}")
    if wanted is not None and wanted not in names:
        raise ContractError(
            f"no adapter is named {wanted!r}; found {', '.join(names) or 'no name'}"
        )
    return wanted or next(iter(names), None)


def _like(original: Any, leaf: Leaf) -> Any:
    """Give a leaf's values as the kind of array that the original is, on the same devices."""
    if isinstance(original, Leaf):
        return leaf
    array = as_leaf(original, leaf.path).array
    if isinstance(original, np.ndarray) or array is None:
        return np.array(read(leaf), order="C")
    if array.framework == "jax" and array.storage is not None:
        # An NNX variable or a `Ref` would take the new values itself.
        detached = original[...] if array.replaces is None else copy(original)
        array = as_leaf(detached, leaf.path).array or array
    made = array.like(leaf)
    for box in made.boxes:
        buffer = made.buffer(box)
        buffer[...] = read(leaf, box)
        made.put(box, buffer)
    return made.finish()
