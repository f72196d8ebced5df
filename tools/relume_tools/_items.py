"""Tells weights from training state, by what a file records of leaves, or else by name."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from relume import Leaf
from relume.plugin import Keys, Ranked
from relume_tools._arrays import is_floating
from relume_tools._trees import children, first_rank, leaves, nested, rewrite

_OPTIMIZER = re.compile(
    r"(\w+_)?(opt|optim|optimi[sz]er)s?(_?states?(_dicts?)?|_?\d+|_[dg])?|optimi[sz]er_\w+"
)
_TRAINING = re.compile(
    r"(\w+_)?(sched(uler)?|p?rng|grad(ient)?|(data)?loader|iterator|loss(es)?|metric|history"
    r"|callback)s?(_states?)?(_dict)?|random_state"
)
_COUNTERS = re.compile(
    r"(\w+_)?(scaler|loss_scale|random|seed|key|sampler|step|epoch|iter(ation)?|counter|loop"
    r"|hparam|hyper_parameter|config|arg)s?(_states?)?(_dict)?"
)
"""Layers have such names too, so these count only if they hold nothing like a weight."""
_WEIGHTS = re.compile(
    r"(model|net|network|module)(_state|_state_dict|_params|_weights)?"
    r"|state_dict|params|parameters|weights|variables|trainable"
)
_COMPANIONS = {"batch_stats", "non_trainable"}
_TRAINING_CLASSES = re.compile(
    r"optax\.|torch\.optim\.(?!swa_utils)|(tf_)?keras\.src\.optimizers\.|relume_torch.*:Gradients"
)


def _name(key: object) -> str:
    return str(key).lower().replace("-", "_")


def is_ema(key: object, node: Any = None) -> bool:
    averaged = getattr(first_rank(node), "kind", "").endswith(":AveragedModel")
    return averaged or bool(re.search(r"(^|[^a-z])ema(s?$|[^a-z])", _name(key)))


def is_named_weights(key: object) -> bool:
    return bool(_WEIGHTS.fullmatch(_name(key)))


def is_companion(key: object) -> bool:
    """Say whether this is the state that a functional model needs beside its parameters."""
    return key in _COMPANIONS


def has_parameters(node: Any) -> bool:
    return any(leaf.role == "parameter" for leaf in leaves(node).values())


def _is_optimizer(key: object, node: Any) -> bool:
    parts = children(node).keys()
    return (
        bool(_OPTIMIZER.fullmatch(_name(key)))
        or bool(_TRAINING_CLASSES.match(getattr(first_rank(node), "kind", "")))
        or "param_groups" in parts
        or parts >= {"mu", "nu"}
    )


def is_training(key: object, node: Any) -> bool:
    """Say whether an item is something that only training needs."""
    roles = {leaf.role for leaf in leaves(node).values()}
    kind = getattr(first_rank(node), "kind", "")
    if "parameter" in roles or (is_ema(key) and kind.endswith(":EmaState")):
        return False
    if roles & {"slot", "gradient"} or _is_optimizer(key, node):
        return True
    if "buffer" in roles:
        return False
    if _TRAINING.fullmatch(_name(key)):
        # A layer may be called `user_history`. Gradients and callbacks hold kernels too.
        is_layer = any(keys[-1:] in (("kernel",), ("embedding",)) for keys in leaves(node))
        return not is_layer or bool(re.search("grad|callback", _name(key)))
    is_per_rank = isinstance(node, Ranked) and node.resize != "first"
    has_weights = any(leaf.shape and is_floating(leaf.dtype) for leaf in leaves(node).values())
    return not has_weights and (is_per_rank or bool(_COUNTERS.fullmatch(_name(key))))


def _is_state(key: object, node: Any) -> bool:
    """Say whether an item is itself a state, with items of its own, such as a `TrainState`."""
    parts = grouped(node)
    if any(_is_optimizer(name, part) and not has_parameters(part) for name, part in parts.items()):
        return True
    if getattr(first_rank(node), "kind", "") and has_parameters(node):
        return False
    return not is_ema(key, node) and any(name in ("params", "trainable") for name in parts)


def grouped(node: Any) -> dict[Any, Any]:
    """Give a container's items. A flat file of a whole state gets its top level back."""
    parts = children(node)
    split = [re.split("[./]", key, maxsplit=1) for key in parts if isinstance(key, str)]
    heads = {head for head, *rest in split if rest}
    is_state = any(_OPTIMIZER.fullmatch(head) or head == "rng" or is_ema(head) for head in heads)
    if not is_state or len(split) < len(parts) or heads & parts.keys() or has_parameters(node):
        return parts
    items: dict[Any, Any] = {}
    for (head, *rest), part in zip(split, parts.values(), strict=True):
        if rest:
            items.setdefault(head, {})[rest[0]] = part
        else:
            items[head] = part
    return items


def items(node: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Give the items of a state, and those of each state inside it."""
    for key, item in grouped(node).items():
        if not is_training(key, item) and _is_state(key, item):
            yield from items(item, (*keys, key))
        else:
            yield (*keys, key), item


def is_flat(node: Any) -> bool:
    return not any(children(part) and leaves(part) for part in children(node).values())


def _training_leaves(tree: Any) -> set[int]:
    found: set[int] = set()
    for keys, item in items(tree):
        if is_training(keys[-1], item):
            rewrite(item, lambda _, value: found.add(id(value)))
    return found


def holds_weights(tree: Any) -> Callable[[Keys, Leaf], bool]:
    """Give a test of whether a leaf of this tree is a weight, and not a part of training state."""
    training = _training_leaves(tree)

    def is_weight(keys: Keys, leaf: Leaf) -> bool:
        if leaf.role != "value":
            return leaf.role in ("parameter", "buffer")
        # A bare scalar among the items is a counter or a rate.
        return id(leaf) not in training and (bool(leaf.shape) or len(keys) > 1 or "." in leaf.path)

    return is_weight


def without_training(tree: Any) -> tuple[Any, list[Keys]]:
    """Give a tree without its training state, and the items that went."""
    found = dict(items(tree))
    gone = [keys for keys, item in found.items() if is_training(keys[-1], item)]
    if is_flat(grouped(tree)):
        # Every array of a bare `state_dict` is the model's, whatever it is called.
        gone = [keys for keys in gone if not isinstance(first_rank(found[keys]), Leaf)]
    kept = {keys: item for keys, item in found.items() if keys not in gone}
    return (nested(kept) if gone else tree), gone
