"""Finds the moving averages of a model's weights, and puts one in place of the weights."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

from relume import ContractError, Leaf, NotFoundError
from relume.plugin import Keys
from relume_tools._state.items import is_companion, is_ema
from relume_tools._state.names import Segments, label, segments, slashed
from relume_tools._state.prefixes import subtree
from relume_tools._state.sizes import storage_of
from relume_tools._state.trees import DROP, children, leaves, rewrite
from relume_tools._state.wording import array_type, listed, plural
from relume_tools._work.export.weights import Weights

Averages = dict[str, dict[Segments, Leaf]]
"""Each average by its path, with its arrays under the model's names."""


def _averages(keys: Keys, node: Any, names: set[Segments]) -> Averages:
    """Find each copy of the model's weights in an EMA item, however it is wrapped or listed.

    A copy is under each prefix that the most of the model's `names` follow. For a model with `w`,
    an item with `0/module.w` and `1/module.w` has copies under `0/module` and `1/module`.
    """
    found = {segments(path): leaf for path, leaf in leaves(node).items()}
    matches = Counter(path[:i] for path in found for i in range(len(path) + 1) if path[i:] in names)
    most = max(matches.values(), default=0)
    averages = {}
    for prefix, count in matches.items():
        # Some EMA wrappers keep the model itself too, as `online_model`.
        if count < most or "online_model" in prefix or any(map(is_companion, prefix)):
            continue
        depth = len(prefix)
        copy = {path[depth:]: leaf for path, leaf in found.items() if path[:depth] == prefix}
        averages["/".join((label(keys), *prefix))] = copy
    return averages


def _averages_of_part(keys: Keys, node: Any, names: set[Segments]) -> Averages:
    """Find the averages of the one part of a model that has all their names, such as its `net`."""
    fitting = []
    for part in {name[0] for name in names if len(name) > 1}:
        inner = {name[1:] for name in names if name[:1] == (part,)}
        found: Averages = {}
        for path, average in _averages(keys, node, inner).items():
            arrays = {name for name, leaf in average.items() if leaf.shape}
            if len(arrays) > 1 and arrays <= inner:
                found[path] = {(part, *name): leaf for name, leaf in average.items()}
        # Any two layers have `weight` and `bias` in common, so a few equal names prove nothing.
        covers_most = 2 * sum(map(len, found.values())) > len(leaves(node))
        if found and (covers_most or "online_model" in children(node)):
            fitting.append(found)
    return fitting[0] if len(fitting) == 1 else {}


def _all_averages(model: Any, emas: dict[Keys, Any]) -> Averages:
    names = {segments(keys) for keys in leaves(model)}
    found: Averages = {}
    for keys, node in emas.items():
        found |= (
            _averages(keys, node, names)
            or _averages_of_part(keys, node, names)
            or _listed_average(keys, node, model)
        )
    return found


def _listed_average(keys: Keys, node: Any, model: Any) -> Averages:
    """Name the list that diffusers' `EMAModel` keeps: of all the parameters, or those that train.

    Only a model that relume saved tells its parameters from its buffers.
    """
    shadows = children(node).get("shadow_params")
    if not isinstance(shadows, list) or not all(isinstance(leaf, Leaf) for leaf in shadows):
        return {}
    # `parameters()` gives a tied one once.
    unique: dict[object, tuple[Segments, Leaf]] = {}
    for path, leaf in leaves(model).items():
        if leaf.role == "parameter":
            unique.setdefault(storage_of(leaf), (segments(path), leaf))
    every = dict(unique.values())
    for chosen in (every, {name: leaf for name, leaf in every.items() if leaf.trainable}):
        if shadows and [x.shape for x in chosen.values()] == [x.shape for x in shadows]:
            return {f"{label(keys)}/shadow_params": dict(zip(chosen, shadows, strict=True))}
    return {}


def take_inner_emas(model: Weights, place: Keys) -> dict[Keys, Any]:
    """Take out of a model the averages that it keeps of itself, as a LightningModule may."""
    paths = [segments(keys) for keys in leaves(model.tree)]
    heads = {path[0] for path in paths if len(path) > 1 and is_ema(path[0])}
    if not heads:
        return {}
    rest = rewrite(model.tree, lambda keys, value: DROP if segments(keys)[0] in heads else value)
    emas = {(*place, head): subtree(model.tree, head) for head in sorted(heads)}
    if not all(_all_averages(rest, {keys: node}) for keys, node in emas.items()):
        model.notes.append(f"It holds {listed(sorted(heads))}, with other names than the model's.")
        return {}
    model.tree = rest
    return emas


def _lone_averages(keys: Keys, node: Any) -> dict[str, Any]:
    """Find each average in an EMA item, when there is no model to compare names with."""
    parts = children(node)
    if "n_averaged" in parts:
        return {label(keys): subtree(node, "module")}
    is_numbered = all(re.fullmatch(r"[\d.]+", str(key)) for key in parts)
    if parts and is_numbered and all(map(children, parts.values())):
        return _all_lone_averages({(*keys, key): part for key, part in parts.items()})
    return {label(keys): node}


def _all_lone_averages(emas: dict[Keys, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for keys, node in emas.items():
        found |= _lone_averages(keys, node)
    return found


def _ends_with_id(path: str, wanted: str) -> bool:
    """Say whether an ID names an average: `1` names `ema/1`, `ema_1` and `ema1`, not `ema_11`."""
    name = "/" + slashed(path.removesuffix("/module").replace('"', ""))
    return any(name.endswith(before + slashed(wanted)) for before in ("/", "_", "ema"))


def _choose_ema(paths: list[str], wanted: str | None) -> str:
    if wanted is None:
        fitting = paths
    elif wanted in paths:
        fitting = [wanted]
    else:
        fitting = [path for path in paths if _ends_with_id(path, wanted)]
        # An item stands for the one average that it wraps: `ema` for `ema/module`.
        fitting = fitting or [path for path in paths if path.startswith(f"{wanted}/")]
    if len(fitting) == 1:
        return fitting[0]
    remedy = f"choose with --ema from {listed(paths)}, or pass --no-ema"
    if fitting:
        raise ContractError(f"there are several EMAs; {remedy}")
    raise NotFoundError(f"there is no EMA {wanted!r}; {remedy}")


def _with_average(model: Weights, path: str, average: dict[Segments, Leaf]) -> Weights:
    """An average often covers only what trains. Buffers and frozen weights come from the model."""
    own = leaves(model.tree)
    # An average may hold just one of two tied names, and it serves for both.
    by_storage = {
        storage_of(leaf): average[segments(keys)]
        for keys, leaf in own.items()
        if segments(keys) in average
    }
    missing = []

    def averaged(keys: Keys, leaf: Any) -> Any:
        if not isinstance(leaf, Leaf):
            return leaf
        other = average.get(segments(keys)) or by_storage.get(storage_of(leaf))
        if other is None:
            missing.append(leaf)
            return leaf
        if other.shape != leaf.shape:
            raise ContractError(
                f"{other.path} is {array_type(other)} and {leaf.path} is {array_type(leaf)}, so "
                "one is not the average of the other; choose with --item, or pass --no-ema"
            )
        return other

    tree = rewrite(model.tree, averaged)
    notes = list(model.notes)
    if missing:
        notes.append(f"{plural(len(missing), 'array')} that it lacks came from {model.source}.")
    return Weights(tree, path, notes)


def _as_weight(keys: Keys, value: Any) -> Any:
    """Unmark an average that is saved as an optimizer's slot, since an export drops slots."""
    is_slot = isinstance(value, Leaf) and value.role == "slot"
    return replace(value, role="value") if is_slot else value


def prefer_ema(model: Weights | None, emas: dict[Keys, Any], wanted: str | None) -> Weights:
    """Give the model with the values of the `wanted` average, or with no model, that alone."""
    for keys, node in emas.items():
        if wanted is None and getattr(node, "kind", "").startswith("optax."):
            raise ContractError(
                f"{label(keys)} is optax's state, which is too small early in a run unless debias "
                f"was off; pass --ema {keys[-1]} to take it as it is, or --no-ema"
            )
    emas = {keys: rewrite(node, _as_weight) for keys, node in emas.items()}
    if model is None:
        lone = _all_lone_averages(emas)
        path = _choose_ema(list(lone), wanted)
        return Weights(lone[path], path)
    found = _all_averages(model.tree, emas)
    if not found:
        raise ContractError(
            f"the names in {listed([label(keys) for keys in emas])} are not those in "
            f"{model.source}; export one as it is with --item, or pass --no-ema"
        )
    path = _choose_ema(list(found), wanted)
    return _with_average(model, path, found[path])
