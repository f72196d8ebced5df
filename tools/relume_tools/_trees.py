"""Walks and rearranges trees, whether they hold live arrays or the leaves of a checkpoint."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from difflib import get_close_matches
from typing import Any

import numpy as np

from relume import ContractError, Leaf, NotFoundError
from relume.plugin import Keys, Ranked, spell

Segments = tuple[str, ...]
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


def is_array(value: object) -> bool:
    return hasattr(value, "shape") and not isinstance(value, np.generic)


def flatten(node: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Give each value that has no parts, as the first rank has it."""
    if parts := children(node):
        for key, child in parts.items():
            yield from flatten(child, (*keys, key))
    else:
        yield keys, first_rank(node)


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


def segments(keys: Iterable[object]) -> Segments:
    """Cut a path at every boundary, so that `{"a.b": x}` and `{"a": {"b": x}}` look alike."""
    return tuple(part for key in keys for part in re.split("[./]", str(key)))


def label(keys: Keys) -> str:
    return spell(keys) or "/"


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
    if [*parts] != [*range(len(node))]:
        return parts
    if isinstance(node, deque):
        return deque(parts.values(), node.maxlen)
    return kind(*parts.values()) if hasattr(node, "_fields") else kind(parts.values())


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

    return {} if (result := visit(tree, ())) is DROP else result


def without_ranks(node: Any) -> Any:
    parts = {key: without_ranks(child) for key, child in children(node).items()}
    return remake(first_rank(node), parts) if parts else first_rank(node)


def _spelling(path: str) -> Segments:
    path = path.replace('"', "").strip("/")
    return segments([path]) if path else ()


def is_under(keys: Keys, prefix: str) -> bool:
    """Say whether a prefix covers a path, given as its keys are or as it is printed."""
    wanted = _spelling(prefix)
    return wanted in (segments(keys)[: len(wanted)], _spelling(spell(keys))[: len(wanted)])


def only(tree: Any, prefixes: list[str]) -> Any:
    """Keep what is under these prefixes, at the paths that it has."""
    paths = [keys for keys, _ in flatten(tree)]
    for prefix in prefixes:
        if not any(is_under(keys, prefix) for keys in paths):
            depth = len(_spelling(prefix))
            known = {"/".join(segments(keys)[:depth]) for keys in paths}
            hint = "".join(f" (nearest: {name!r})" for name in get_close_matches(prefix, known, 1))
            raise NotFoundError(f"the checkpoint holds nothing under {prefix!r}{hint}")
    return rewrite(
        tree, lambda keys, value: value if any(is_under(keys, p) for p in prefixes) else DROP
    )


def subtree(tree: Any, prefix: str) -> Any:
    """Give what is under a prefix, without the prefix. It may end inside a dotted key."""
    node, depth = only(tree, [prefix]), len(_spelling(prefix))
    while depth > 0:
        parts = children(node)
        key = next(iter(parts))
        if len(parts) > 1 or len(segments([key])) > depth:
            if any(len(segments([name])) <= depth for name in parts):
                raise ContractError(
                    f"{prefix!r} is ambiguous: it names {', '.join(map(str, parts))}"
                )
            return {re.split("[./]", name, maxsplit=depth)[-1]: v for name, v in parts.items()}
        node, depth = parts[key], depth - len(segments([key]))
    return node
