"""Folds adapters into the weights that they adapt."""

import re
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from relume import ContractError, Leaf, UnsupportedError
from relume.plugin import Keys, materialise
from relume_tools._arrays import as_leaf, cast, fingerprint, is_floating, read
from relume_tools._lora._flax import Order, Orders, flax_update
from relume_tools._lora._pairs import (
    Bases,
    Pair,
    base_weights,
    find_pairs,
    inside_model,
    is_adapter,
    plain,
    wrapping,
)
from relume_tools._lora._peft import Layer, check_base_is_original, peft_updates, read_settings
from relume_tools._lora._source import open_source
from relume_tools._lora._update import Update, lazy_leaves
from relume_tools._trees import DROP, children, flatten, is_array, label, nested, rewrite, segments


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
    PEFT's wrappers are taken out of the names, so that the plain model loads the result.

    Args:
        tree: A tree of arrays, such as Flax parameters or a `state_dict()`, which gives arrays of
            the same kind. A model or a checkpoint's path gives NumPy arrays.
        adapters: The adapters, if they are not in `tree`: a tree, a checkpoint or a PEFT folder.
        config: For PEFT: a `LoraConfig`, a dict like one, or the path of `adapter_config.json`.
            By default it is the file in the folder of the adapters.
        name: For PEFT: which adapter to fuse, if the model has several.
        fan_in_fan_out: For PEFT: whether square weights are (inputs, outputs), over the config.
        order: For Flax: the input and output axes of weights that several orders fit, such as
            "oio", or `{pattern: order}`.
        trust: Allow code that a checkpoint names to run.
    """
    with ExitStack() as stack:
        base = open_source(tree, stack, trust=trust)
        apart = None if adapters is None else open_source(adapters, stack, trust=trust)
        config = (apart or base).config if config is None else config
        fused = fuse(base.tree, apart and apart.tree, config, name, fan_in_fan_out, order)
        return fused if children(tree) else materialise(fused, read)


def fuse(
    tree: Any, apart: Any, config: Any, name: str | None, fan_in_fan_out: bool | None, order: Order
) -> Any:
    """Check everything, and give the fused tree. What was a lazy `Leaf` is still one."""
    own = dict(flatten(tree))
    source = own if apart is None else dict(flatten(apart))
    if apart is not None and (mixed := next(filter(is_adapter, own), None)):
        raise ContractError(f"the base has adapters of its own, such as {label(mixed)}; split it")
    every = find_pairs(source)
    _refuse_variants(source, every)
    if not every:
        raise ContractError("there are no LoRA adapters, neither lora/a and b nor lora_A and B")
    name = _choose_name(every, name)
    pairs = [pair for pair in every if pair.name in (None, name)]
    bases = base_weights(own, pairs)
    is_peft = any(pair.style != "flax" for pair in pairs)
    new = _replacements(own, source, bases, name, is_peft)

    def leaf(keys: Keys, values: dict[Keys, Any]) -> Leaf:
        return replace(as_leaf(values[keys], label(keys)), path=label(keys))

    orders, weights = Orders(order), own | new
    updates: dict[Keys, Update] = {}
    layers: dict[Keys, Layer] = {}
    for pair in pairs:
        keys = bases.of(pair, anywhere=apart is not None)
        if keys in updates or keys in layers:
            raise ContractError(f"{label(keys)} has two adapters; the second is {label(pair.a)}")
        parts = leaf(keys, weights), leaf(pair.a, source), leaf(pair.b, source)
        if pair.style == "flax":
            updates[keys] = flax_update(*parts, orders, in_einsum=pair.in_einsum)
        else:
            layers[keys] = Layer(pair, *parts)
    orders.check_all_used()
    if layers:
        if config is None:
            raise ContractError(
                "a checkpoint does not record PEFT's alpha; give the config that the adapters "
                "were trained with (config=, --config or --alpha)"
            )
        settings = read_settings(config)
        if not all("base_layer" in segments(keys) for keys in layers):
            check_base_is_original(settings)
        made = peft_updates([*layers.values()], settings, fan_in_fan_out)
        updates |= zip(layers, made, strict=True)
    new |= zip(updates, lazy_leaves([*updates.values()]), strict=True)
    example = own[next(iter(updates))]
    new = {keys: _like(own.get(keys, example), value) for keys, value in new.items()}
    if is_peft:
        return _unwrapped(own, new, next(iter(updates))[:-1])
    return rewrite(tree, lambda keys, value: DROP if is_adapter(keys) else new.get(keys, value))


def _refuse_variants(values: dict[Keys, Any], pairs: list[Pair]) -> None:
    known = {keys for pair in pairs for keys in (pair.a, pair.b)}
    modules = {pair.module for pair in pairs if pair.style != "flax"}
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


def _replacements(
    own: dict[Keys, Any], source: dict[Keys, Any], bases: Bases, name: str | None, is_peft: bool
) -> dict[Keys, Leaf]:
    """Give the weights that were trained in full beside the adapters, such as a head or biases."""
    found, omitted, confirmed = {}, {}, set()
    for keys, value in source.items():
        path = segments(keys)
        if not is_array(value):
            continue
        if "modules_to_save" in path[:-1]:
            if path[path.index("modules_to_save") + 1] != name:
                continue
        elif source is own or is_adapter(keys) or "original_module" in path:
            continue
        leaf = as_leaf(value, label(keys))
        within = inside_model(path) if is_peft and source is not own else ()
        place = bases.find(plain(path) if is_peft else path, within)
        base = None if place is None else as_leaf(own[place], label(place))
        if leaf.omitted:
            omitted[keys] = leaf.fingerprint
            if base and (base.shape, fingerprint(base)) == (leaf.shape, leaf.fingerprint):
                confirmed.add(leaf.fingerprint)
            elif base:
                raise ContractError(
                    f"{label(place or ())} is not the weight that these adapters were trained on: "
                    "its fingerprint differs; give the same base, in the same dtype"
                )
        elif place and base and (leaf.trainable is not False or leaf.role == "buffer"):
            found[place] = cast(leaf, base.dtype) if is_floating(base.dtype) else leaf
        elif not place and is_peft:
            found[(None, ".".join(inside_model(path)))] = leaf
        elif not place:
            raise ContractError(f"{label(keys)} is no adapter, and the base has no such weight")
    # A published file holds just one of two tied names.
    if absent := [keys for keys, digest in omitted.items() if digest not in confirmed]:
        raise ContractError(
            f"the base lacks {label(absent[0])}, which the adapters were trained on"
        )
    return found


def _like(original: Any, leaf: Leaf) -> Any:
    """Give a leaf's values as the kind of array that the original is, on the same devices."""
    if isinstance(original, Leaf):
        return leaf
    array = as_leaf(original, leaf.path).array
    if isinstance(original, np.ndarray) or array is None:
        return np.array(read(leaf), order="C")
    made = array.like(leaf)
    for box in made.boxes:
        buffer = made.buffer(box)
        buffer[...] = read(leaf, box)
        made.put(box, buffer)
    return made.finish()


def _unwrapped(own: dict[Keys, Any], new: dict[Keys, Any], model: Keys) -> dict[Any, Any]:
    """Give the weights under their plain names. One that the base lacks goes into `model`."""
    result = {}
    for keys, value in (own | new).items():
        if not is_adapter(keys):
            result[_plain_keys((*model, *keys[1:]) if keys[0] is None else keys)] = value
    return nested(result)


def _plain_keys(keys: Keys) -> Keys:
    added, start, result = wrapping(segments(keys)), 0, []
    for key in keys:
        pieces = re.findall("[^./]*[./]?", str(key))[: len(segments([key]))]
        kept = [piece for index, piece in enumerate(pieces, start) if index not in added]
        if kept:
            result.append(key if kept == pieces else "".join(kept).rstrip("./"))
        start += len(pieces)
    return tuple(result)
