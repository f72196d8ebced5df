"""A record's natural tree, as Orbax can hold it. The rest is in the manifest alone."""

from collections import deque
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np

from relume.plugin import Fields, Keys, Leaf, Ranked, Record, materialise, spell

_LONGEST_LIST = 1024
"""Orbax makes an array of each number, so a longer list of them becomes one array."""


class Adapted:
    """The tree that Orbax is to see, and the places where that is not what was saved."""

    def __init__(self, record: Record) -> None:
        self.dropped: list[Keys] = []
        self.renamed: list[Keys] = []
        tree = materialise(
            self._with_pure_dicts(record.tree, ()),
            lambda leaf: None if leaf.omitted else record.owner(leaf),
        )
        self.tree = self._adapt(tree, (), "")

    def _with_pure_dicts(self, node: Any, keys: Keys, in_nnx: bool = False) -> Any:
        """Show each NNX object as `nnx.to_pure_dict` does.

        That has dicts for sequences, a shared variable once, and nothing that is empty.
        """
        if type(node) is Ranked:
            return self._with_pure_dicts(node.first, keys, in_nnx)
        if type(node) not in (Fields, dict, list, tuple):
            return node
        in_nnx = in_nnx or _is_nnx(node)
        parts = {
            key: self._with_pure_dicts(child, (*keys, key), in_nnx)
            for key, child in (node.items() if isinstance(node, dict) else enumerate(node))
        }
        if not in_nnx:
            return parts if isinstance(node, dict) else type(node)(parts.values())
        static = node.optional if type(node) is Fields else frozenset()
        self.dropped += [(*keys, key) for key in parts if key in static]
        return {key: part for key, part in parts.items() if key not in static and _is_listed(part)}

    def _adapt(self, node: Any, keys: Keys, name: str) -> Any:
        if isinstance(node, dict):
            texts = _distinct_keys(node)
            self.renamed += [(*keys, key) for key, text in texts.items() if text != str(key)]
            return {
                texts[key]: self._adapt(child, (*keys, key), f"{name}.{texts[key]}")
                for key, child in node.items()
            }
        if isinstance(node, list | tuple | deque):
            if len(node) > _LONGEST_LIST and all(isinstance(item, int | float) for item in node):
                return self._adapt(np.array(node), keys, name)
            items = [self._adapt(item, (*keys, i), f"{name}.{i}") for i, item in enumerate(node)]
            return tuple(items) if isinstance(node, tuple) else items
        value = _nearest(node, name)
        if value is None and node is not None:
            self.dropped.append(keys)
        return value


def _is_nnx(node: object) -> bool:
    if not isinstance(node, Fields):
        return False
    bases = getattr(node.imported_class(), "__mro__", ())
    return any(name.startswith("flax.nnx.") for name in [node.kind, *(b.__module__ for b in bases)])


def _is_listed(part: object) -> bool:
    if isinstance(part, Leaf):
        return part.tied_to is None
    return bool(part) if isinstance(part, dict) else part is not None


def named_values(node: Any, keys: tuple[object, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Give each value of an adapted tree, under the dotted name that Orbax stores it by."""
    if isinstance(node, dict | list | tuple):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from named_values(child, (*keys, key))
    elif node is not None:
        yield ".".join(map(str, keys)), node


def _nearest(node: Any, name: str) -> Any:
    """Give the nearest value that Orbax can hold under this dotted name, or else None."""
    if isinstance(node, bytes | bytearray):
        return np.frombuffer(node, np.uint8)
    if isinstance(node, str | PurePath):
        is_unicode = str(node).encode(errors="ignore").decode() == str(node)
        # Orbax looks a string up by a JSON pointer, in which these two characters have a meaning.
        if not is_unicode or "/" in name or "~" in name:
            return None
        return str(node)
    if isinstance(node, np.ndarray | np.generic | int | float | complex):
        values = np.asarray(node)
        if values.dtype.kind not in "biufc" and values.dtype.type.__module__ != "ml_dtypes":
            return None
        return node if isinstance(node, int | float | np.number | np.bool_) else values
    return node if isinstance(node, Leaf) else None


def _distinct_keys(node: dict[Any, Any]) -> dict[Any, str]:
    """Give each key a text from which no two arrays get the same dotted name."""
    texts = {key: _key_text(key) for key in node}
    taken: set[str] = set()
    # Shorter keys go first, so that "a.b" finds "a" taken. Of "1" and 1, the text keeps its name.
    for key in sorted(node, key=lambda key: (len(texts[key]), key != texts[key])):
        text = texts[key]
        if any(text[:end] in taken for end, char in enumerate(text) if char == "."):
            text = text.replace(".", "%2E")
        while text in taken:
            text += "_"
        taken.add(text)
        texts[key] = text
    return texts


def _key_text(key: Any) -> str:
    if isinstance(key, str) and key and key.isprintable():
        return key
    return spell([key])
