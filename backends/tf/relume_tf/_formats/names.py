"""Arranges the `/`-joined names of a foreign file as a tree."""

from collections.abc import Iterable
from typing import Any

from relume import CorruptError
from relume.plugin import Fields, Keys, dig, spell
from relume_tf._notes import FOREIGN_OPTIMIZER


def tree_of(values: Iterable[tuple[Keys, object]], where: object) -> dict[object, object]:
    """Nest values. Beside an array `w`, the name `w/Adam` becomes `w.Adam`."""
    root: dict[object, object] = {}
    # Shorter paths go first, so that `w` is in place when `w/Adam` comes.
    for keys, value in sorted(values, key=lambda pair: len(pair[0])):
        node, rest = root, list(keys)
        while len(rest) > 1:
            child = node.setdefault(rest[0], {})
            if isinstance(child, dict):
                node, rest = child, rest[1:]
            else:
                rest[:2] = [f"{rest[0]}.{rest[1]}"]
        if rest[0] in node:
            raise CorruptError(f"{where} gives two values the name {spell(keys)}")
        node[rest[0]] = value
    return root


def with_optimizer_noted(tree: Any, keys: Keys, recorded: dict[str, Any]) -> Any:
    """Mark the part of a tree that is an optimizer, and add what the file records of it."""
    if not isinstance(dig(tree, keys), dict):
        return tree
    optimizer = Fields(dig(tree, keys))
    optimizer.notes = {FOREIGN_OPTIMIZER: recorded}
    if not keys:
        return optimizer
    dig(tree, keys[:-1])[keys[-1]] = optimizer
    return tree
