"""Tells weights from training state, by what a file records of leaves, or else by name."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from relume import Leaf
from relume.plugin import Keys, Ranked
from relume_tools._state.arrays import cast_leaf, is_floating
from relume_tools._state.names import segments, split_name
from relume_tools._state.trees import (
    children,
    first_rank,
    leaves,
    nested,
    rewrite,
    saved_class,
    values_of_all_ranks,
)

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
_EMA_WORD = re.compile(r"(^|[^a-z])ema(s?$|[^a-z])")
"""Finds `ema` as a word: in `model_ema` and `ema2`, and not in `schema`."""
_COMPANIONS = {"batch_stats", "non_trainable"}
_TRAINING_CLASSES = re.compile(
    r"optax\.|torch\.optim\.(?!swa_utils)|(tf_)?keras\.src\.optimizers\.|relume_torch.*:Gradients"
)


def _name(key: object) -> str:
    return str(key).lower().replace("-", "_")


def is_ema(key: object, node: Any = None) -> bool:
    return saved_class(node).endswith(":AveragedModel") or bool(_EMA_WORD.search(_name(key)))


def is_named_weights(key: object) -> bool:
    return bool(_WEIGHTS.fullmatch(_name(key)))


def is_companion(key: object) -> bool:
    """Say whether this is the state that a functional model needs beside its parameters."""
    return key in _COMPANIONS


def is_metric_state(keys: Keys) -> bool:
    """Say whether a path is in what a save adds for a model's metric. No `state_dict` has it."""
    return "_metric_state" in segments(keys)


def encoded_leaves(node: Any) -> set[Leaf]:
    """Give the parts of tensor subclasses, such as codes and scales. None means anything alone."""
    parts = children(node)
    if "tensor_subclass" in parts:
        return {value for value in values_of_all_ranks(node) if isinstance(value, Leaf)}
    return {leaf for part in parts.values() for leaf in encoded_leaves(part)}


def has_parameters(node: Any) -> bool:
    return any(leaf.role == "parameter" for leaf in leaves(node).values())


def _is_optimizer(key: object, node: Any) -> bool:
    parts = children(node).keys()
    return (
        bool(_OPTIMIZER.fullmatch(_name(key)))
        or bool(_TRAINING_CLASSES.match(saved_class(node)))
        or "param_groups" in parts
        or parts >= {"mu", "nu"}
    )


def is_training(key: object, node: Any) -> bool:
    """Say whether an item is something that only training needs."""
    roles = {leaf.role for leaf in leaves(node).values()}
    is_optax_ema = is_ema(key) and saved_class(node).endswith(":EmaState")
    # A `TrainState` has slots, and beside them parameters that nothing marks as such.
    is_whole_state = "slot" in roles and any(
        leaf.role == "value" and "params" in keys for keys, leaf in leaves(node).items()
    )
    if "parameter" in roles or is_optax_ema or is_whole_state:
        return False
    if roles & {"slot", "gradient"} or _is_optimizer(key, node):
        return True
    if "buffer" in roles:
        return False
    if _TRAINING.fullmatch(_name(key)):
        # A kernel or an embedding marks a layer that only has such a name, as `user_history` does.
        # Gradients and callbacks are the exception, since they hold copies of layers.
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
    if saved_class(node) and has_parameters(node):
        return False
    return not is_ema(key, node) and any(name in ("params", "trainable") for name in parts)


def grouped(node: Any) -> dict[Any, Any]:
    """Give a container's items. A flat file of a whole state gets its top level back.

    So `{"model.w": x, "optimizer.m": y}` gives `{"model": {"w": x}, "optimizer": {"m": y}}`.
    """
    parts = children(node)
    if not _is_flattened_state(parts) or has_parameters(node):
        return parts
    groups: dict[Any, Any] = {}
    for name, part in parts.items():
        head, *rest = split_name(name, maxsplit=1)
        if rest:
            groups.setdefault(head, {})[rest[0]] = part
        else:
            groups[head] = part
    return groups


def _is_flattened_state(parts: dict[Any, Any]) -> bool:
    """Say whether the names start with those of a state's items, as `optimizer.m` does."""
    if not all(isinstance(name, str) for name in parts):
        return False
    split = [split_name(name, maxsplit=1) for name in parts]
    heads = {head for head, *rest in split if rest}
    if heads & parts.keys():
        return False
    return any(_OPTIMIZER.fullmatch(head) or head == "rng" or is_ema(head) for head in heads)


def items(node: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Give the items of a state, and those of each state inside it."""
    for key, item in grouped(node).items():
        if not is_training(key, item) and _is_state(key, item):
            yield from items(item, (*keys, key))
        else:
            yield (*keys, key), item


def is_flat(node: Any) -> bool:
    """Say whether every array is directly in this container, as in a `state_dict`."""
    return not any(children(part) and leaves(part) for part in children(node).values())


def _training_leaves(tree: Any) -> set[int]:
    """Give the `id` of each value that belongs to training state, on any rank."""
    training = [item for keys, item in items(tree) if is_training(keys[-1], item)]
    return {id(value) for value in values_of_all_ranks(training)}


def holds_weights(tree: Any) -> Callable[[Keys, Leaf], bool]:
    """Give a test of whether a leaf of this tree is a weight, and not a part of training state."""
    training = _training_leaves(tree)

    def is_weight(keys: Keys, leaf: Leaf) -> bool:
        if is_metric_state(keys):
            return False
        if leaf.role != "value":
            return leaf.role in ("parameter", "buffer")
        # A bare scalar among the items is a counter or a rate.
        is_bare_scalar = not leaf.shape and len(keys) <= 1 and "." not in leaf.path
        return id(leaf) not in training and not is_bare_scalar

    return is_weight


def with_dtype(tree: Any, dtype: Any) -> Any:
    """Cast the floating-point weights. Optimizers, generators and counters stay as they are."""
    if dtype is None:
        return tree
    is_weight, encoded = holds_weights(tree), encoded_leaves(tree)

    def convert(keys: Keys, leaf: Any) -> Any:
        if not isinstance(leaf, Leaf) or leaf.omitted or leaf in encoded:
            return leaf
        return cast_leaf(leaf, dtype) if is_floating(leaf.dtype) and is_weight(keys, leaf) else leaf

    return rewrite(tree, convert)


def without_training(tree: Any) -> tuple[Any, list[Keys]]:
    """Give a tree without its training state, and the items that went."""
    found = dict(items(tree))
    gone = [keys for keys, item in found.items() if is_training(keys[-1], item)]
    if is_flat(grouped(tree)):
        # Every array of a bare `state_dict` is the model's, whatever it is called.
        gone = [keys for keys in gone if not isinstance(first_rank(found[keys]), Leaf)]
    kept = {keys: item for keys, item in found.items() if keys not in gone}
    return (nested(kept) if gone else tree), gone
