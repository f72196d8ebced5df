"""Walks and rearranges trees, whether they hold live arrays or the leaves of a checkpoint."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from typing import Any

import numpy as np

from relume import Leaf
from relume.plugin import Keys, Ranked

DROP: Any = object()
"""What a function given to `rewrite` returns for a value that is to go."""


def first_rank(node: Any) -> Any:
    while isinstance(node, Ranked):
        node = node.first
    return node


def children(node: Any) -> dict[Any, Any]:
    """Give a container's parts by key, as the first rank has them, or none for anything else."""
    node = first_rank(node)
    if isinstance(node, Mapping):
        return dict(node)
    return dict(enumerate(node)) if isinstance(node, list | tuple | deque) else {}


def saved_class(node: Any) -> str:
    """Give the class that a container was saved from, as `module:name`, or "" for a plain one."""
    return getattr(first_rank(node), "kind", "")


def is_array(value: object) -> bool:
    return hasattr(value, "shape") and not isinstance(value, np.generic)


def flatten(node: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Give each value that has no parts, as the first rank has it."""
    if parts := children(node):
        for key, child in parts.items():
            yield from flatten(child, (*keys, key))
    else:
        yield keys, first_rank(node)


def values_of_all_ranks(node: Any) -> Iterator[Any]:
    """Give each value that has no parts, once for each rank that has one of its own."""
    parts = node.values if isinstance(node, Ranked) else children(node)
    if not parts:
        yield node
    for part in parts.values():
        yield from values_of_all_ranks(part)


def leaves(node: Any) -> dict[Keys, Leaf]:
    return {keys: value for keys, value in flatten(node) if isinstance(value, Leaf)}


def nested(values: Mapping[Keys, object]) -> dict[Any, Any]:
    """Put values in plain dicts, each at its path."""
    root: dict[Any, Any] = {}
    for keys, value in values.items():
        node = root
        for key in keys[:-1]:
            node = node.setdefault(key, {})
        node[keys[-1]] = value
    return root


def remake(node: Any, parts: dict[Any, Any]) -> Any:
    """Give a container like this one with these parts. A list with gaps becomes a dict."""
    if isinstance(node, dict):
        made = copy(node)
        made.clear()
        for key, part in parts.items():
            made[key] = part
        return made
    kind: Any = type(node)
    if isinstance(node, Mapping):
        return kind(parts)
    if list(parts) != list(range(len(node))):
        return parts
    if isinstance(node, deque):
        return deque(parts.values(), node.maxlen)
    is_named_tuple = hasattr(node, "_fields")
    return kind(*parts.values()) if is_named_tuple else kind(parts.values())


def rewrite(tree: Any, change: Callable[[Keys, Any], object]) -> Any:
    """Copy a tree with each value changed, on every rank. A container left empty goes too."""

    def visit(node: Any, keys: Keys) -> Any:
        if isinstance(node, Ranked):
            ranks = survivors({rank: visit(value, keys) for rank, value in node.values.items()})
            return Ranked(ranks, node.size, node.resize) if ranks else DROP
        if not (parts := children(node)):
            return change(keys, node)
        parts = survivors({key: visit(child, (*keys, key)) for key, child in parts.items()})
        return remake(node, parts) if parts else DROP

    def survivors(parts: dict[Any, Any]) -> dict[Any, Any]:
        return {key: part for key, part in parts.items() if part is not DROP}

    result = visit(tree, ())
    return {} if result is DROP else result


def without_ranks(node: Any) -> Any:
    """Copy a tree as the first rank has it."""
    parts = {key: without_ranks(child) for key, child in children(node).items()}
    return remake(first_rank(node), parts) if parts else first_rank(node)
