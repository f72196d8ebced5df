"""Reads what Orbax wrote by itself: one tree in any of its layouts, or a step's items."""

from typing import Any

from relume import CorruptError, UnsupportedError
from relume.plugin import Location, Reader, foreign_record
from relume_jax._formats.orbax.chunks import StoredArray
from relume_jax._formats.orbax.foreign_tree import TreeFolder, is_array
from relume_jax._formats.orbax.grain import read_iterator
from relume_jax._formats.orbax.metadata import StepMetadata, read_json
from relume_jax._formats.specs import (
    STEP_METADATA,
    TREE_METADATA,
    UNFINISHED,
    VERSION_1_MARK,
    holds_tree,
)

_JSON_FILES = ("metadata", "metrics", "data.json")
"""The names under which Orbax's handlers write an item that is JSON."""
_MARKS = {STEP_METADATA, "commit_success.txt"}
_FILES_OF_A_TREE = {"manifest.ocdbt", "ocdbt.process_0", "_sharding"}


def open_foreign(folder: Location) -> Reader:
    step = StepMetadata()
    if STEP_METADATA in folder.names:
        step = read_json(folder / STEP_METADATA, StepMetadata)
    uncommitted = step.commit_timestamp_nsecs is None and "commit_success.txt" not in folder.names
    if uncommitted or UNFINISHED in folder.name + folder.parent.name:
        raise _unfinished(folder)
    opaque: list[str] = []
    tree, metadata = _content(folder, step, opaque), dict(step.custom_metadata or {})
    if not holds_tree(folder):
        if "metrics" in tree and len(tree) > 1:
            metadata["metrics"] = tree.pop("metrics")
        tree = _without_default_name(tree, folder)
    record = foreign_record(tree, metadata)
    if not record.leaves and (opaque or not (tree or holds_tree(folder))):
        raise UnsupportedError(
            f"{folder} holds no arrays as Orbax's own handlers write them: it has lost its items, "
            "or only the handler that wrote them can load them"
        )
    return _ForeignReader(record)


class _ForeignReader(Reader):
    """Its arrays may keep chunks, in memory or in temporary files, until it is closed."""

    def close(self) -> None:
        super().close()
        for leaf in self.record.leaves.values():
            if isinstance(leaf.array, StoredArray):
                leaf.array.forget_chunks()


def _without_default_name(items: dict[str, Any], folder: Location) -> Any:
    """Give a lone item by itself, if its name is one that Orbax chose, and not the user."""
    defaults = ["default", "state", "pytree"] if VERSION_1_MARK in folder.names else ["default"]
    for name in defaults:
        if list(items) == [name]:
            return items[name]
    return items


def _unfinished(folder: Location) -> CorruptError:
    return CorruptError(
        f"{folder} is an unfinished Orbax save; use a checkpoint that was committed"
    )


def _content(folder: Location, step: StepMetadata, opaque: list[str]) -> Any:
    """Give the tree in a folder, or else a dict of the items in the folders inside it.

    `opaque` gains the name of each file that can only be given as its bytes.
    """
    if holds_tree(folder):
        return TreeFolder(folder).tree()
    if _FILES_OF_A_TREE & set(folder.names):
        raise CorruptError(f"{folder / TREE_METADATA} is missing; use another copy")
    if any(UNFINISHED in name for name in folder.names):
        raise _unfinished(folder)
    names = [name for name in folder.names if (folder / name).names and not name.startswith(".")]
    items = {name: _item_content(folder / name, opaque) for name in names}
    handlers = step.item_handlers if isinstance(step.item_handlers, dict) else {}
    for name, handler in handlers.items():
        if name not in items and any(kind in str(handler) for kind in ("PyTree", "Standard")):
            raise CorruptError(f"{folder} has lost its item {name!a}; use another copy")
    return items


def _item_content(item: Location, opaque: list[str]) -> Any:
    """Give an item as its handler would. That of an unknown handler is a dict of its files."""
    if holds_tree(item):
        return TreeFolder(item).tree()
    if is_array(item):
        return TreeFolder(item.parent).array(item.name)
    if (states := read_iterator(item)) is not None:
        return states
    files = [name for name in item.names if (item / name).size() is not None]
    files = [name for name in files if name not in _MARKS and not name.startswith(".")]
    if json_files := [name for name in _JSON_FILES if name in files]:
        return read_json(item / json_files[0], Any)
    parts = _content(item, StepMetadata(), opaque)
    if not parts and len(files) == 1 and files[0].endswith(".json"):
        return read_json(item / files[0], Any)
    opaque += files
    return parts | {name: (item / name).read() for name in files}
