"""Finds the weights for inference in a training state, preferring an exponential moving average."""

import re
from typing import Any

from relume import ContractError, Leaf, NotFoundError
from relume.plugin import Keys, spell
from relume_tools._state.arrays import is_floating
from relume_tools._state.items import (
    has_parameters,
    is_companion,
    is_ema,
    is_flat,
    is_metric_state,
    is_named_weights,
    is_training,
    items,
    without_training,
)
from relume_tools._state.names import label, segments
from relume_tools._state.prefixes import is_under, subtree
from relume_tools._state.trees import DROP, children, leaves, rewrite, without_ranks
from relume_tools._state.wording import listed
from relume_tools._work.export.ema import prefer_ema, take_inner_emas
from relume_tools._work.export.weights import Weights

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
    """Give the one item that may hold the weights, and refuse to choose among several."""
    models = [keys for keys, item in candidates.items() if has_parameters(item)]
    named = [keys for keys in candidates if is_named_weights(keys[-1])]
    containers = [
        keys
        for keys, item in candidates.items()
        if children(item) and any(is_floating(leaf.dtype) for leaf in leaves(item).values())
    ]
    if models:
        rivals = models
    elif named:
        # Beside `model`, a tree such as `teacher` may be the one wanted, but a lone array is not.
        rivals = containers
    else:
        # Beside `blocks`, a lone array such as `embed` may be a weight that would be lost.
        rivals = list(candidates)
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
    matches = [_WRAPPERS.match(str(name)) for name in parts]
    prefixes = {match[0] if match else "" for match in matches}
    prefix = prefixes.pop() if len(prefixes) == 1 else ""
    if prefix and not has_parameters(model.tree):
        model.tree = {name.removeprefix(prefix): part for name, part in parts.items()}
        model.notes.append(f"The names lose their prefix {prefix!r}.")


def _without_ema(key: object) -> str:
    return re.sub("^ema_|_ema$", "", str(key))


def _companions(tree: Any, place: Keys, average: str | None) -> dict[Any, tuple[Keys, Any]]:
    """Find the state that a functional model needs beside its weights, such as `batch_stats`.

    Each is given by name, with its path. If the weights are the EMA at the path `average`, that
    EMA's own state wins: `ema_batch_stats` beside `ema_params`, or `ema/batch_stats`.
    """
    own, averaged = {}, {}
    for keys, node in items(tree):
        if keys[:-1] == place[:-1] and is_companion(keys[-1]):
            if leaves(node):
                own[keys[-1]] = keys, node
        elif average and is_ema(keys[-1]):
            inside = {(*keys, key): part for key, part in children(node).items()}
            for where, part in ({keys: node} | inside).items():
                name = _without_ema(where[-1])
                is_beside = spell(where[:-1]) == average.rpartition("/")[0]
                if is_beside and is_companion(name) and leaves(part):
                    averaged[name] = where, part
    return own | averaged


def _models_and_emas(tree: Any) -> tuple[dict[Keys, Any], dict[Keys, Any]]:
    """Give the items that may be a model, and those that are averages of one."""
    models, emas = {}, {}
    for keys, node in items(tree):
        if is_training(keys[-1], node) or is_companion(_without_ema(keys[-1])):
            continue
        # An item that is one scalar, such as `ema_decay`, is a setting.
        if not any(leaf.shape or inner for inner, leaf in leaves(node).items()):
            continue
        if is_ema(keys[-1], node):
            emas[keys] = node
        else:
            models[keys] = node
    return models, emas


def _check_ema_exists(emas: dict[Keys, Any], wanted: str | None) -> None:
    if wanted is not None and not emas:
        raise NotFoundError(f"there is no EMA {wanted!r}: the checkpoint holds no EMA at all")


def _no_weights(tree: Any) -> NotFoundError:
    held = listed([label(keys) for keys, _ in items(tree)]) or "nothing"
    return NotFoundError(f"found no weights among {held}; name their item with --item")


def _take_item(tree: Any, item: str, *, ema: str | None, no_ema: bool) -> Weights:
    """Give the item that the user named: as it is, unless `ema` names an average of it."""
    is_everything = not item.strip("/")
    model = Weights(without_training(tree)[0] if is_everything else subtree(tree, item), item)
    _, every_ema = _models_and_emas(tree)
    emas = {keys: node for keys, node in every_ema.items() if not is_under(keys, item)}
    _check_ema_exists(emas, ema)
    if emas and not no_ema:
        if ema is not None:
            model = prefer_ema(model, emas, ema)
        elif not any(map(is_ema, segments([item]))):
            model.notes.append(f"For an EMA, add --ema with {listed([*map(label, emas)])}.")
    if not leaves(model.tree):
        raise _no_weights(tree)
    return model


def _find_weights(tree: Any, *, ema: str | None, no_ema: bool) -> Weights:
    """Find the model, put its average in its place, and add its companions."""
    candidates, emas = _models_and_emas(tree)
    model: Weights | None = None
    place: Keys = ()
    if leaves(tree) and _is_bare_model(tree):
        model = Weights(without_training(tree)[0], "the whole checkpoint")
        emas = {}
    elif candidates:
        place = _choose_model(candidates)
        model = Weights(candidates[place], label(place))
    if model is not None:
        _unwrap(model)
        if not emas:
            emas = take_inner_emas(model, place)
    _check_ema_exists(emas, ema)
    average = None
    if emas and not no_ema:
        model = prefer_ema(model, emas, ema)
        place = place or next(iter(emas))
        average = model.source
    if model is None or not leaves(model.tree):
        raise _no_weights(tree)
    companions = _companions(tree, place, average) if place else {}
    if companions:
        model.tree = {_without_ema(place[-1]): model.tree}
        model.tree |= {name: node for name, (_, node) in companions.items()}
        model.source += f" and {listed([label(keys) for keys, _ in companions.values()])}"
    return model


def choose(tree: Any, *, item: str | None, ema: str | None, no_ema: bool) -> Weights:
    """Give a state's weights for inference, as the first rank has them. Some may be omitted."""
    if item is None:
        model = _find_weights(tree, ema=ema, no_ema=no_ema)
    else:
        model = _take_item(tree, item, ema=ema, no_ema=no_ema)
    model.tree = rewrite(without_ranks(model.tree), _for_inference)
    return model


def _for_inference(keys: Keys, value: Any) -> Any:
    is_slot = isinstance(value, Leaf) and value.role == "slot"
    return DROP if is_slot or is_metric_state(keys) else value
