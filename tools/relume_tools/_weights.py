"""Finds the weights for inference in a training state, preferring an exponential moving average."""

import re
from typing import Any

from relume import ContractError, Leaf, NotFoundError
from relume.plugin import Keys, spell
from relume_tools._arrays import is_floating
from relume_tools._ema import Weights, listed, prefer_ema, take_inner_emas
from relume_tools._items import (
    has_parameters,
    is_companion,
    is_ema,
    is_flat,
    is_named_weights,
    is_training,
    items,
    without_training,
)
from relume_tools._trees import (
    DROP,
    children,
    is_under,
    label,
    leaves,
    rewrite,
    segments,
    subtree,
    without_ranks,
)

_LAYER = re.compile(r"[A-Z]\w*_\d+|(layers?|blocks?)_?\d+")
_WRAPPERS = re.compile(r"((module|_orig_mod)\.)+")


def _is_bare_model(tree: Any) -> bool:
    """Say whether the whole checkpoint is one model's weights, with no item around them."""
    for keys, item in items(tree):
        is_item = (
            is_ema(keys[-1], item) or is_named_weights(keys[-1]) or is_training(keys[-1], item)
        )
        if is_item and children(item) and leaves(item):
            return False
    is_model = bool(getattr(tree, "kind", "")) and has_parameters(tree)
    return is_model or is_flat(tree) or any(_LAYER.fullmatch(str(key)) for key in children(tree))


def _choose_model(candidates: dict[Keys, Any]) -> Keys:
    models = [keys for keys, item in candidates.items() if has_parameters(item)]
    named = [keys for keys in candidates if is_named_weights(keys[-1])]
    containers = [
        keys
        for keys, item in candidates.items()
        if children(item) and any(is_floating(leaf.dtype) for leaf in leaves(item).values())
    ]
    # A second tree of arrays may be the weights that are wanted, whatever the first is called.
    # And beside a tree with no telling name, a lone array may be one more weight.
    rivals = models or (containers if named else [*candidates])
    likely = list(dict.fromkeys(rivals + named))
    if len(likely) > 1:
        raise ContractError(
            "it is unclear which item holds the weights; choose with --item from "
            f"{listed([label(keys) for keys in likely])}, or pass --item / for all of them"
        )
    return likely[0]


def _unwrap(model: Weights) -> None:
    """Take off what DDP and `torch.compile` put before every name of a `state_dict()`."""
    parts = children(model.tree)
    prefixes = {found and found[0] for found in map(_WRAPPERS.match, map(str, parts))}
    if len(prefixes) == 1 and (prefix := prefixes.pop()) and not has_parameters(model.tree):
        model.tree = {name.removeprefix(prefix): part for name, part in parts.items()}
        model.notes.append(f"The names lose their prefix {prefix!r}.")


def _without_ema(key: object) -> str:
    return re.sub("^ema_|_ema$", "", str(key))


def _companions(tree: Any, place: Keys, average: str | None) -> dict[Any, tuple[Keys, Any]]:
    """Find the state that a functional model needs beside its weights, the average's if it can."""
    own, averaged = {}, {}
    for keys, node in items(tree):
        if keys[:-1] == place[:-1] and is_companion(keys[-1]):
            own[keys[-1]] = keys, node
        elif average and is_ema(keys[-1]):
            inside = {(*keys, key): part for key, part in children(node).items()}
            for where, part in ({keys: node} | inside).items():
                is_beside = spell(where[:-1]) == average.rpartition("/")[0]
                if is_beside and is_companion(name := _without_ema(where[-1])) and leaves(part):
                    averaged[name] = where, part
    return {name: found for name, found in own.items() if leaves(found[1])} | averaged


def choose(tree: Any, *, item: str | None, ema: str | None, no_ema: bool) -> Weights:
    """Give the weights. `item` is taken as it is, unless `ema` names an average of it."""
    everything = dict(items(tree))
    useful = {
        keys: node
        for keys, node in everything.items()
        if not is_training(keys[-1], node)
        and any(leaf.shape or inner for inner, leaf in leaves(node).items())
    }
    useful = {k: node for k, node in useful.items() if not is_companion(_without_ema(k[-1]))}
    emas = {keys: node for keys, node in useful.items() if is_ema(keys[-1], node)}
    candidates = {keys: node for keys, node in useful.items() if keys not in emas}
    model, place, average = None, None, None
    if item is not None:
        model = Weights(subtree(tree, item) if item.strip("/") else without_training(tree)[0], item)
        emas = {k: v for k, v in emas.items() if not is_under(k, item)}
        if ema is None:
            if emas and not no_ema and not any(map(is_ema, segments([item]))):
                model.notes.append(f"For an EMA, add --ema with {listed([*map(label, emas)])}.")
            emas = {}
    elif leaves(tree) and _is_bare_model(tree):
        model, emas = Weights(without_training(tree)[0], "the whole checkpoint"), {}
    elif candidates:
        place = _choose_model(candidates)
        model = Weights(candidates[place], label(place))
    if model and item is None:
        _unwrap(model)
        emas = emas or take_inner_emas(model, place or ())
    if ema is not None and not emas:
        raise NotFoundError(f"there is no EMA {ema!r}: the checkpoint holds no EMA at all")
    if emas and not no_ema:
        model = prefer_ema(model, emas, ema)
        place, average = place or next(iter(emas)), model.source
    if model is None or not leaves(model.tree):
        held = listed([label(keys) for keys in everything]) or "nothing"
        raise NotFoundError(f"found no weights among {held}; name their item with --item")
    if place and item is None and (beside := _companions(tree, place, average)):
        model.tree = {_without_ema(place[-1]): model.tree} | {k: v[1] for k, v in beside.items()}
        model.source += f" and {listed([label(keys) for keys, _ in beside.values()])}"
    model.tree = rewrite(without_ranks(model.tree), _for_inference)
    return model


def _for_inference(keys: Keys, value: Any) -> Any:
    if isinstance(value, Leaf) and value.omitted:
        raise ContractError(
            f"{value.path} was omitted from the checkpoint; restore it onto its base and save "
            "that, or use `relume lora fuse BASE DST --adapters CHECKPOINT`"
        )
    return DROP if isinstance(value, Leaf) and value.role == "slot" else value
