"""Finds the weights for inference in a training state, preferring an exponential moving average."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from relume import ContractError, Leaf, NotFoundError
from relume.plugin import Keys
from relume_tools._files import storage_of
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
from relume_tools._terminal import array_type, plural
from relume_tools._trees import (
    DROP,
    Segments,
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


@dataclass
class Weights:
    tree: Any
    source: str
    """Where in the checkpoint they are."""
    notes: list[str] = field(default_factory=list)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:20]) + f" and {len(names) - 20} more" * (len(names) > 20)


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
    containers = [keys for keys, item in candidates.items() if children(item)]
    # A second tree of arrays may be the weights that are wanted, whatever the first is called.
    # And beside a tree with no telling name, a lone array may be one more weight.
    rivals = models or (containers if named else [*candidates])
    likely = list(dict.fromkeys(rivals + named))
    if len(likely) > 1:
        raise ContractError(
            "it is unclear which item holds the weights; choose with --item from "
            f"{_listed([label(keys) for keys in likely])}, or pass --item / for all of them"
        )
    return likely[0]


def _averages(keys: Keys, node: Any, names: set[Segments]) -> dict[str, dict[Segments, Leaf]]:
    """Find each copy of the model's weights in an EMA item, however it is wrapped or listed."""
    found = {segments(path): leaf for path, leaf in leaves(node).items()}
    votes = Counter(path[:i] for path in found for i in range(len(path) + 1) if path[i:] in names)
    most = max(votes.values(), default=0)
    return {
        "/".join((label(keys), *prefix)): {
            path[len(prefix) :]: leaf
            for path, leaf in found.items()
            if path[: len(prefix)] == prefix
        }
        for prefix, count in votes.items()
        if count == most and "online_model" not in prefix
    }


def _lone_averages(keys: Keys, node: Any) -> dict[str, Any]:
    """Find each average in an EMA item, when there is no model to compare names with."""
    parts = children(node)
    if "n_averaged" in parts:
        return {label(keys): subtree(node, "module")}
    is_numbered = all(re.fullmatch(r"[\d.]+", str(key)) for key in parts)
    if parts and is_numbered and all(map(children, parts.values())):
        return {k: v for key in parts for k, v in _lone_averages((*keys, key), parts[key]).items()}
    return {label(keys): node}


def _choose_ema(paths: list[str], wanted: str | None) -> str:
    def answers(path: str) -> bool:
        name = path.removesuffix("/module").replace('"', "")
        endings = (
            f"{boundary}{(wanted or '').replace('.', '/')}" for boundary in ("/", "_", "ema")
        )
        return f"/{name}".replace(".", "/").endswith(tuple(endings))

    fitting = [path for path in paths if wanted is None or answers(path)]
    fitting = [wanted] if wanted in paths else fitting
    if len(fitting) == 1:
        return fitting[0]
    problem = "there are several EMAs" if fitting else f"there is no EMA {wanted!r}"
    remedy = f"choose with --ema from {_listed(paths)}, or pass --no-ema"
    raise (ContractError if fitting else NotFoundError)(f"{problem}; {remedy}")


def _with_average(model: Weights, path: str, average: dict[Segments, Leaf]) -> Weights:
    """An average often covers only what trains. Buffers and frozen weights come from the model."""
    own = leaves(model.tree)
    by_storage = {storage_of(own[k]): average[segments(k)] for k in own if segments(k) in average}
    missing = []

    def averaged(keys: Keys, leaf: Any) -> Any:
        if not isinstance(leaf, Leaf):
            return leaf
        if (other := average.get(segments(keys)) or by_storage.get(storage_of(leaf))) is None:
            missing.append(leaf)
            return leaf
        if other.shape != leaf.shape:
            raise ContractError(
                f"{other.path} is {array_type(other)} and {leaf.path} is {array_type(leaf)}, so "
                "one is not the average of the other; choose with --item, or pass --no-ema"
            )
        return other

    tree = rewrite(model.tree, averaged)
    note = f"{plural(len(missing), 'array')} that it lacks came from {model.source}."
    return Weights(tree, path, [note] * bool(missing))


def _prefer_ema(model: Weights | None, emas: dict[Keys, Any], wanted: str | None) -> Weights:
    if model is None:
        lone = {k: v for keys in emas for k, v in _lone_averages(keys, emas[keys]).items()}
        return Weights(lone[path := _choose_ema([*lone], wanted)], path)
    names = {segments(keys) for keys in leaves(model.tree)}
    found = {k: v for keys in emas for k, v in _averages(keys, emas[keys], names).items()}
    if not found:
        raise ContractError(
            f"the names in {_listed([label(keys) for keys in emas])} are not those in "
            f"{model.source}; export one as it is with --item, or pass --no-ema"
        )
    return _with_average(model, path := _choose_ema([*found], wanted), found[path])


def choose(tree: Any, *, item: str | None, ema: str | None, no_ema: bool) -> Weights:
    """Give the weights. `item` is taken as it is, unless `ema` names an average of it."""
    everything = dict(items(tree))
    useful = {
        keys: node
        for keys, node in everything.items()
        if not is_training(keys[-1], node)
        and any(leaf.shape or inner for inner, leaf in leaves(node).items())
    }
    emas = {keys: node for keys, node in useful.items() if is_ema(keys[-1], node)}
    companions = {keys: node for keys, node in useful.items() if is_companion(keys[-1])}
    candidates = {k: node for k, node in useful.items() if k not in emas and k not in companions}
    model, place = None, None
    if item is not None:
        model = Weights(subtree(tree, item) if item.strip("/") else without_training(tree)[0], item)
        emas = {} if ema is None else {k: v for k, v in emas.items() if not is_under(k, item)}
    elif leaves(tree) and _is_bare_model(tree):
        model, emas = Weights(without_training(tree)[0], "the whole checkpoint"), {}
    elif candidates:
        place = _choose_model(candidates)
        model = Weights(candidates[place], label(place))
    if ema is not None and not emas:
        raise NotFoundError(f"there is no EMA {ema!r}: the checkpoint holds no EMA at all")
    if emas and not no_ema:
        model = _prefer_ema(model, emas, ema)
        place = place or next(iter(emas))
    if model is None or not leaves(model.tree):
        held = _listed([label(keys) for keys in everything]) or "nothing"
        raise NotFoundError(f"found no weights among {held}; name their item with --item")
    beside = {keys: node for keys, node in companions.items() if place and keys[:-1] == place[:-1]}
    if place and beside and item is None:
        name = re.sub("^ema_|_ema$", "", str(place[-1]))
        model.tree = {name: model.tree} | {keys[-1]: node for keys, node in beside.items()}
        model.source += f" and {_listed([label(keys) for keys in beside])}"
    model.tree = rewrite(without_ranks(model.tree), _for_inference)
    return model


def _for_inference(keys: Keys, value: Any) -> Any:
    if isinstance(value, Leaf) and value.omitted:
        raise ContractError(
            f"{value.path} was omitted from the checkpoint; restore it onto its base and save "
            "that, or use `relume lora fuse BASE DST --adapters CHECKPOINT`"
        )
    return DROP if isinstance(value, Leaf) and value.role == "slot" else value
