"""Reads what Orbax wrote by itself: one tree in any of its layouts, or a step's items."""

from typing import Any

from relume import CorruptError, UnsupportedError
from relume.plugin import Location, Reader, foreign_record
from relume_jax._formats.orbax.foreign_tree import TreeFolder
from relume_jax._formats.orbax.metadata import StepMetadata, read_json
from relume_jax._formats.specs import STEP_METADATA, TREE_METADATA, UNFINISHED, holds_tree

_JSON_FILES = ("metadata", "metrics", "data.json")
"""The names under which Orbax's handlers write an item that is JSON."""
_FILES_OF_A_TREE = {"manifest.ocdbt", "ocdbt.process_0", "_sharding"}


def open_foreign(folder: Location) -> Reader:
    step = StepMetadata()
    if STEP_METADATA in folder.names:
        step = read_json(folder / STEP_METADATA, StepMetadata)
    uncommitted = step.commit_timestamp_nsecs is None and "commit_success.txt" not in folder.names
    if uncommitted or UNFINISHED in folder.name + folder.parent.name:
        raise _unfinished(folder)
    tree, metadata = _content(folder, step), dict(step.custom_metadata or {})
    if not holds_tree(folder):
        if "metrics" in tree and len(tree) > 1:
            metadata["metrics"] = tree.pop("metrics")
        tree = _without_default_name(tree, folder)
    return Reader(foreign_record(tree, metadata))


def _without_default_name(items: dict[str, Any], folder: Location) -> Any:
    """Give a lone item by itself, if its name is one that Orbax chose, and not the user."""
    defaults = ["default", "state", "pytree"] if "orbax.checkpoint" in folder.names else ["default"]
    for name in defaults:
        if list(items) == [name]:
            return items[name]
    return items


def _unfinished(folder: Location) -> CorruptError:
    return CorruptError(
        f"{folder} is an unfinished Orbax save; use a checkpoint that was committed"
    )


def _content(folder: Location, step: StepMetadata) -> Any:
    """Give the tree in a folder, or else a dict of the items in the folders inside it."""
    if holds_tree(folder):
        return TreeFolder(folder).tree()
    if _FILES_OF_A_TREE & set(folder.names):
        raise CorruptError(f"{folder / TREE_METADATA} is missing; use another copy")
    if any(UNFINISHED in name for name in folder.names):
        raise _unfinished(folder)
    items = {}
    for name in folder.names:
        item = folder / name
        if item.names and not name.startswith("."):
            items[name] = _item_content(item)
    handlers = step.item_handlers if isinstance(step.item_handlers, dict) else {}
    for name, handler in handlers.items():
        if name not in items and any(kind in str(handler) for kind in ("PyTree", "Standard")):
            raise CorruptError(f"{folder} has lost its item {name!a}; use another copy")
    if not items:
        raise UnsupportedError(
            f"{folder} holds no tree and no JSON: it is damaged, or a handler of another kind "
            "wrote it. Open the folder of another item by itself"
        )
    return items


def _item_content(item: Location) -> Any:
    json_files = [name for name in _JSON_FILES if (item / name).size() is not None]
    if json_files and not holds_tree(item):
        return read_json(item / json_files[0], Any)
    return _content(item, StepMetadata())
