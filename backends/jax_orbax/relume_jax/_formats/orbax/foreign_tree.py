"""Reads one tree that Orbax wrote by itself, in any layout of its releases, or that T5X wrote."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from relume import CorruptError, UnsupportedError
from relume.plugin import Array, Location, Unreadable
from relume_jax._formats.flax import read_tree, stored_apart
from relume_jax._formats.orbax.metadata import LeafMetadata, TreeMetadata, read_json
from relume_jax._formats.orbax.zarr import Store
from relume_jax._formats.specs import AGGREGATE, MANIFEST, TREE_METADATA
from relume_jax._variants import KEY

_EMPTY: dict[str, Callable[[], object]] = {
    "Dict": dict,
    "List": list,
    "Tuple": tuple,
    "None": lambda: None,
    "NamedTuple": lambda: None,
}
_ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")


class TreeFolder:
    """The folder of one tree.

    It owns the store of the tree's arrays. Each of its other files is read once, when first needed.
    """

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        metadata = TreeMetadata(tree_metadata={})
        if TREE_METADATA in folder.names:
            metadata = read_json(folder / TREE_METADATA, TreeMetadata)
        self._metadata = metadata
        if metadata.custom_metadata == {"relume": MANIFEST} and MANIFEST not in folder.names:
            raise CorruptError(f"{folder / MANIFEST} is missing; use another copy")
        ocdbt = metadata.use_ocdbt
        if ocdbt is None:
            ocdbt = "manifest.ocdbt" in folder.names
        self._store = Store(folder, ocdbt=ocdbt, zarr3=bool(metadata.use_zarr3))
        # Older releases left out the Zarr 3 chunks that are all zeros.
        sparse = bool(metadata.use_zarr3) and not metadata.store_array_data_equal_to_fill_value
        self._spec = {"fill_missing_data_reads": sparse}

    def tree(self) -> Any:
        try:
            if TREE_METADATA in self._folder.names:
                return self._described_tree()
            return self._listed_tree()
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise CorruptError(
                f"{self._folder} is damaged: its files do not agree ({error!a}); use another copy"
            ) from error

    @cached_property
    def _aggregate(self) -> Any:
        if (file := self._folder / AGGREGATE).size() is None:
            raise CorruptError(f"{file} is missing; use another copy")
        return read_tree(file)

    def _listed_tree(self) -> Any:
        """Give the tree of the aggregate file, with the arrays that it says are stored apart."""
        unlisted = set(self._folder.names)

        def fill(node: Any) -> Any:
            if (name := stored_apart(node)) is not None:
                unlisted.discard(name)
                return self.array(name)
            if isinstance(node, dict):
                return {key: fill(child) for key, child in node.items()}
            return type(node)(map(fill, node)) if isinstance(node, list | tuple) else node

        tree = fill(self._aggregate)
        if lost := [name for name in sorted(unlisted) if is_array(self._folder / name)]:
            raise UnsupportedError(
                f"{self._folder} holds the array {lost[0]!a}, which its file {AGGREGATE!r} does "
                "not list as Orbax and T5X do; load it with the tool that wrote it"
            )
        return tree

    def array(self, name: str) -> Array:
        return self._arrays([name])[name]

    def _described_tree(self) -> Any:
        entries = self._metadata.tree_metadata.values()
        names = [entry.name for entry in entries if entry.is_array]
        if len(set(names)) < len(names):
            name = Counter(names).most_common()[0][0]
            raise CorruptError(
                f"{self._folder} has two arrays that Orbax named {name!a}, so one overwrote the "
                "other; save them again under keys without dots"
            )
        custom = {
            entry.name: self._custom_leaf(entry)
            for entry in entries
            if entry.is_array and entry.value_metadata.value_type not in _ARRAY_TYPES
        }
        arrays = self._arrays([name for name in names if name not in custom]) | custom
        root: dict[Any, Any] = {}
        for entry in entries:
            keys = [key.as_key() for key in entry.key_metadata]
            node = root
            for key in keys[:-1]:
                node = node.setdefault(key, {})
            node.setdefault(keys[-1], self._value(entry, arrays.get(entry.name)))
        return _with_lists(root)

    def _custom_leaf(self, entry: LeafMetadata) -> Array:
        """Give a leaf of a user's own type. Its handler may have stored an array, or anything."""
        try:
            return self.array(entry.name)
        except CorruptError:
            reason = (
                f"has the type {entry.value_metadata.value_type[:200]!a}, which only its own "
                "handler can read; leave it out, or restore it with Orbax"
            )
            return Unreadable((), np.dtype(np.uint8), reason)

    def _value(self, entry: LeafMetadata, array: Array | None) -> object:
        name, kind = entry.name, entry.value_metadata.value_type
        if array is not None:
            if kind == "jax.Array":
                array.framework = "jax"
                if algorithm := self._key_algorithms.get(name):
                    array.variant = KEY + algorithm
            if kind == "scalar" and not array.shape:
                return array.get(array.boxes[0]).item()
            return array
        if kind in _EMPTY:
            return _EMPTY[kind]()
        if entry.value_metadata.skip_deserialize:
            return _follow(self._aggregate, [key.key for key in entry.key_metadata])
        # Orbax takes the name of a string for a JSON pointer, with that syntax's escapes.
        pointer = [part.replace("~1", "/").replace("~0", "~") for part in name.split("/")]
        return _follow(self._strings, pointer)

    @cached_property
    def _strings(self) -> Any:
        return read_json(self._folder / "_strings.json", dict)

    @cached_property
    def _key_algorithms(self) -> dict[str, str | None]:
        """The algorithm of each array that is a random key, by name."""
        folder = self._folder / "array_metadatas"
        if not folder.names:
            return {}
        # Every process's file says the same of keys.
        algorithms = {}
        for entry in read_json(folder / folder.names[0], dict)["array_metadatas"]:
            array = entry["array_metadata"]
            name = array["param_name"]
            algorithms[name] = (array.get("ext_metadata") or {}).get("random_key_impl")
        return algorithms

    def _arrays(self, names: list[str]) -> dict[str, Array]:
        opened = self._store.open(names, self._spec)
        return {name: self._store.as_saved(name, opened[name]) for name in names}


def is_array(folder: Location) -> bool:
    return ".zarray" in folder.names


def _follow(node: Any, keys: list[str]) -> Any:
    for key in keys:
        node = node[key if isinstance(node, dict) else int(key)]
    return node


def _with_lists(node: Any) -> Any:
    """Turn each dict whose keys are 0, 1, 2 and so on into a list."""
    if not isinstance(node, dict):
        return node
    children = {key: _with_lists(child) for key, child in node.items()}
    if children and children.keys() == {*range(len(children))}:
        return [children[index] for index in range(len(children))]
    return children
