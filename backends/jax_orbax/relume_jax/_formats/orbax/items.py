"""How a state is divided into the items of a manager's step.

A folder that is named as a step gets a sub-folder for each item, as `CheckpointManager` expects.
Its root is one tree all the same, whose index points into those sub-folders. So a plain
`Checkpointer` opens it too, and no data is stored twice.
"""

import json
import re
from contextlib import suppress
from enum import StrEnum
from typing import Any, NamedTuple

from relume.plugin import Leaf, Location, Ranked, Record
from relume_jax._formats.orbax import grain
from relume_jax._formats.specs import AGGREGATE, STEP_METADATA, STEP_NAME

DEFAULT = "default"
JSON_FILE = "metadata"
_ITEM_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,99}")
_RESERVED = {DEFAULT, AGGREGATE, "array_metadatas"}
_LONE_VALUE = "checkpoint"
"""The key under which `ArrayRestore` looks for its array."""


class FolderLayout(StrEnum):
    """What a saved folder is to Orbax."""

    TREE = "one tree"
    UNNAMED = "a step with one unnamed item"
    NAMED = "a step with an item for each key"


class Item(NamedTuple):
    """One tree with a store of its own."""

    folder: str
    """Empty for the root."""
    tree: Any
    prefix: str = ""
    """What the names of its arrays begin with."""
    root_prefix: str = ""
    """What stands for `prefix` in the root's tree."""

    def root_name(self, name: str) -> str:
        return self.root_prefix + name.removeprefix(self.prefix)


def choose_layout(location: Location, state: Any) -> FolderLayout:
    if not STEP_NAME.fullmatch(location.name):
        return FolderLayout.TREE
    if isinstance(state, dict) and list(state) == [DEFAULT]:
        return FolderLayout.NAMED
    # An object, such as a `TrainState`, is a subclass.
    if type(state) is not dict or not state or not all(map(_can_name_an_item, state)):
        return FolderLayout.UNNAMED
    if (earlier := _layout_of_latest_step(location.parent)) is not None:
        return earlier
    values = _of_rank(state, 0).values()
    has_arrays = any(type(value) is Leaf for value in values)
    has_json = any(isinstance(value, dict | bytes) and _text(value) for value in values)
    return FolderLayout.UNNAMED if has_arrays and not has_json else FolderLayout.NAMED


def _can_name_an_item(key: object) -> bool:
    return isinstance(key, str) and key not in _RESERVED and bool(_ITEM_NAME.fullmatch(key))


def _layout_of_latest_step(run: Location) -> FolderLayout | None:
    steps = filter(None, map(STEP_NAME.fullmatch, run.names))
    for step in sorted(steps, key=lambda found: int(found[1]), reverse=True):
        names = (run / step[0]).names
        if STEP_METADATA in names:
            return FolderLayout.UNNAMED if DEFAULT in names else FolderLayout.NAMED
    return None


def whole_tree(adapted: Any) -> Any:
    """Orbax saves only a container that has something in it."""
    return adapted if _is_tree(adapted) else {"value": adapted}


def divide(adapted: Any, layout: FolderLayout) -> list[Item]:
    if layout is not FolderLayout.NAMED:
        return [Item("" if layout is FolderLayout.TREE else DEFAULT, whole_tree(adapted))]
    return [
        Item(name, part, "", f"{name}.")
        if _is_tree(part)
        else Item(name, {_LONE_VALUE: part}, _LONE_VALUE, name)
        for name, part in adapted.items()
    ]


def _is_tree(node: Any) -> bool:
    return isinstance(node, dict | list | tuple) and bool(node)


def json_files(record: Record, size: int) -> dict[str, dict[str, bytes]]:
    """Give the files in which `JsonRestore` and Grain look for each item that has no arrays.

    A saved iterator is only a dict or bytes, so any such item gets Grain's files.
    """
    files = {}
    for name, part in record.tree.items():
        if _text(_of_rank(part, 0)) is None:
            continue
        values = [_of_rank(part, rank) for rank in range(_ranks_in(part) or size)]
        texts = [text for text in map(_text, values) if text]
        if len(texts) < len(values):
            continue
        own = {}
        if isinstance(values[0], dict | bytes):
            own = {grain.file_name(rank, len(texts)): text for rank, text in enumerate(texts)}
        if not isinstance(values[0], bytes) and len(set(texts)) == 1:
            own[JSON_FILE] = texts[0]
        if own:
            files[name] = own
    return files


def _text(value: Any) -> bytes | None:
    """Give a value as JSON, if it can be. The bytes of a Grain loader are JSON already."""
    with suppress(TypeError, ValueError):
        if isinstance(value, bytes):
            return value if isinstance(json.loads(value), dict) else None
        return json.dumps(value).encode()
    return None


def _of_rank(node: Any, rank: int) -> Any:
    if type(node) is Ranked:
        return _of_rank(node.values.get(rank, node.first), rank)
    if isinstance(node, dict):
        return {key: _of_rank(child, rank) for key, child in node.items()}
    return [_of_rank(child, rank) for child in node] if type(node) in (list, tuple) else node


def _ranks_in(node: Any) -> int:
    """Give the size of the job that saved a part, or 0 if nothing in it is kept per rank."""
    if type(node) is Ranked:
        return int(node.size)
    children = node.values() if isinstance(node, dict) else node
    return max(map(_ranks_in, children), default=0) if isinstance(node, dict | list | tuple) else 0
