"""Finds the moving averages of a model's weights, and puts one in place of the weights."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from relume import ContractError, Leaf, NotFoundError
from relume.plugin import Keys
from relume_tools._files import storage_of
from relume_tools._items import is_companion, is_ema
from relume_tools._terminal import array_type, plural
from relume_tools._trees import DROP, Segments, children, label, leaves, rewrite, segments, subtree

Averages = dict[str, dict[Segments, Leaf]]
"""Each average by its path, with its arrays under the model's names."""


@dataclass
class Weights:
    tree: Any
    source: str
    """Where in the checkpoint they are."""
    notes: list[str] = field(default_factory=list)


def listed(names: list[str]) -> str:
    return ", ".join(names[:20]) + f" and {len(names) - 20} more" * (len(names) > 20)


def _averages(keys: Keys, node: Any, names: set[Segments]) -> Averages:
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
        if count == most and "online_model" not in prefix and not any(map(is_companion, prefix))
    }


def _averages_of_part(keys: Keys, node: Any, names: set[Segments]) -> Averages:
    """Find the averages of the one part of a model that has all their names, such as its `net`."""
    fitting = []
    for part in {name[0] for name in names if len(name) > 1}:
        inner = {name[1:] for name in names if name[:1] == (part,)}
        found = {
            path: {(part, *name): leaf for name, leaf in average.items()}
            for path, average in _averages(keys, node, inner).items()
            if len(arrays := {name for name in average if average[name].shape}) > 1
            and arrays <= inner
        }
        # Two layers are both a weight and a bias, so most of the item must fit.
        if 2 * sum(map(len, found.values())) > len(leaves(node)) or "online_model" in children(
            node
        ):
            fitting += [found] * bool(found)
    return fitting[0] if len(fitting) == 1 else {}


def _all_averages(model: Any, emas: dict[Keys, Any]) -> Averages:
    names = {segments(keys) for keys in leaves(model)}
    found: Averages = {}
    for keys, node in emas.items():
        found |= _averages(keys, node, names) or _averages_of_part(keys, node, names)
    return found


def take_inner_emas(model: Weights, place: Keys) -> dict[Keys, Any]:
    """Take out of a model the averages that it keeps of itself, as a LightningModule may."""
    heads = {segments(keys)[0] for keys in leaves(model.tree) if len(segments(keys)) > 1}
    if not (heads := set(filter(is_ema, heads))):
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
    # An item stands for the one average that it wraps.
    fitting = fitting or [path for path in paths if path.startswith(f"{wanted}/")]
    if len(fitting) == 1:
        return fitting[0]
    problem = "there are several EMAs" if fitting else f"there is no EMA {wanted!r}"
    remedy = f"choose with --ema from {listed(paths)}, or pass --no-ema"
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
    return Weights(tree, path, model.notes + [note] * bool(missing))


def _as_weight(keys: Keys, value: Any) -> Any:
    is_slot = isinstance(value, Leaf) and value.role == "slot"
    return replace(value, role="value") if is_slot else value


def prefer_ema(model: Weights | None, emas: dict[Keys, Any], wanted: str | None) -> Weights:
    for keys, node in emas.items():
        if wanted is None and getattr(node, "kind", "").startswith("optax."):
            raise ContractError(
                f"{label(keys)} is optax's state, which is too small early in a run unless debias "
                f"was off; pass --ema {keys[-1]} to take it as it is, or --no-ema"
            )
    emas = {keys: rewrite(node, _as_weight) for keys, node in emas.items()}
    if model is None:
        lone = {k: v for keys in emas for k, v in _lone_averages(keys, emas[keys]).items()}
        return Weights(lone[path := _choose_ema([*lone], wanted)], path)
    if not (found := _all_averages(model.tree, emas)):
        raise ContractError(
            f"the names in {listed([label(keys) for keys in emas])} are not those in "
            f"{model.source}; export one as it is with --item, or pass --no-ema"
        )
    return _with_average(model, path := _choose_ema([*found], wanted), found[path])
