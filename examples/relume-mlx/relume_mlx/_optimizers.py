"""MLX's optimizers. They hold no parameters, only slots in a tree that is shaped like the model."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx.optimizers import MultiOptimizer, Optimizer

from relume.plugin import Branch, Fields, Keys, Scope, Stage, require_same_class, slots_by_name
from relume_mlx._arrays import new_array


def describe_optimizer(optimizer: Optimizer) -> Branch:
    if isinstance(optimizer, MultiOptimizer):
        parts = Fields(enumerate(optimizer.optimizers))
        return Branch(lambda scope: parts, lambda _: optimizer, Stage.OPTIMIZER)

    counters = {key: part for key, part in optimizer.state.items() if isinstance(part, mx.array)}
    trees = {key: part for key, part in optimizer.state.items() if key not in counters}
    options = {
        name: value
        for name, value in vars(optimizer).items()
        if not name.startswith("_") and not callable(value)
    }

    def assign(slots: Any) -> None:
        trees.clear()
        for name, own in slots.items():
            _insert(trees, name, own)

    def content(scope: Scope) -> Fields:
        require_same_class(scope, optimizer)
        slots = slots_by_name(dict(_slots(trees, ())), new_array, assign)
        return Fields(options=Fields(options), counters=Fields(counters), slots=slots)

    def rebuild(restored: Fields) -> Optimizer:
        vars(optimizer).update(restored["options"])
        # The setter has the next update make the slots that are lacking.
        optimizer.state = {**restored["counters"], **trees}
        return optimizer

    return Branch(content, rebuild, Stage.OPTIMIZER)


def _slots(tree: Any, name: Keys) -> Iterator[tuple[Keys, dict[str, Any]]]:
    """Give each parameter's name, with the dict that holds its arrays."""
    parts = tree if isinstance(tree, dict) else dict(enumerate(tree))
    if any(isinstance(part, mx.array) for part in parts.values()):
        yield name, parts
    else:
        for key, part in parts.items():
            yield from _slots(part, (*name, key))


def _insert(tree: Any, name: Keys, slots: dict[str, Any]) -> Any:
    """Undo `_slots`. A number is a position in a list, and an empty dict stands for nothing yet."""
    if not name:
        return slots
    key, *rest = name
    if isinstance(key, int):
        tree = [*tree, *({} for _ in range(len(tree), key + 1))]
    else:
        tree.setdefault(key, {})
    tree[key] = _insert(tree[key], tuple(rest), slots)
    return tree
