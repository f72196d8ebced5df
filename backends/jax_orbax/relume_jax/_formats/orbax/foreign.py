"""Reads what Orbax wrote by itself: one tree in any of its layouts, or a step's items."""

import json
from collections import Counter
from collections.abc import Callable
from functools import cached_property, lru_cache
from threading import Lock
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from relume import CorruptError, UnsupportedError
from relume.plugin import Array, Box, Location, Reader, foreign_record
from relume_jax._formats.flax import read_tree
from relume_jax._formats.orbax.zarr import Store
from relume_jax._formats.specs import (
    AGGREGATE,
    MANIFEST,
    STEP_METADATA,
    TREE_METADATA,
    UNFINISHED,
    holds_tree,
)
from relume_jax._variants import KEY

T = TypeVar("T")
_SEQUENCE = 1
_PLACEHOLDER = "PLACEHOLDER://"
_EMPTY: dict[str, Callable[[], object]] = {"Dict": dict, "List": list, "Tuple": tuple}
_EMPTY |= dict.fromkeys(("None", "NamedTuple"), type(None))
_JSON_FILES = ("metadata", "metrics", "data.json")


class _Key(msgspec.Struct):
    key: str
    key_type: int


class _Value(msgspec.Struct):
    value_type: str
    skip_deserialize: bool = False


class _Entry(msgspec.Struct):
    key_metadata: list[_Key]
    value_metadata: _Value


class _Tree(msgspec.Struct):
    tree_metadata: dict[str, _Entry]
    use_ocdbt: bool | None = None
    use_zarr3: bool | None = False
    store_array_data_equal_to_fill_value: bool = False
    custom_metadata: Any = None


class _Step(msgspec.Struct):
    item_handlers: dict[str, str | None] | str | None = None
    commit_timestamp_nsecs: int | msgspec.UnsetType | None = msgspec.UNSET
    custom_metadata: dict[str, Any] | None = None


def open_foreign(folder: Location) -> Reader:
    step = _json(folder / STEP_METADATA, _Step) if STEP_METADATA in folder.names else _Step()
    uncommitted = step.commit_timestamp_nsecs is None and "commit_success.txt" not in folder.names
    if uncommitted or UNFINISHED in folder.name + folder.parent.name:
        raise _unfinished(folder)
    tree, metadata = _content(folder, step), dict(step.custom_metadata or {})
    if not holds_tree(folder):
        if "metrics" in tree and len(tree) > 1:
            metadata["metrics"] = tree.pop("metrics")
        # Orbax itself names the item of a checkpoint that has just one.
        unnamed = (
            ("default", "state", "pytree") if "orbax.checkpoint" in folder.names else ("default",)
        )
        if len(tree) == 1 and (name := next(iter(tree))) in unnamed:
            tree = tree[name]
    return Reader(foreign_record(tree, metadata))


def _unfinished(folder: Location) -> CorruptError:
    return CorruptError(
        f"{folder} is an unfinished Orbax save; use a checkpoint that was committed"
    )


def _content(folder: Location, step: _Step) -> Any:
    if holds_tree(folder):
        return _Item(folder).tree()
    if {"manifest.ocdbt", "ocdbt.process_0", "_sharding"} & {*folder.names}:
        raise CorruptError(f"{folder / TREE_METADATA} is missing; use another copy")
    if any(UNFINISHED in name for name in folder.names):
        raise _unfinished(folder)
    items = {}
    for name in folder.names:
        if (item := folder / name).names and not name.startswith("."):
            files = [file for file in _JSON_FILES if (item / file).size() is not None]
            is_json = files and not holds_tree(item)
            items[name] = _json(item / files[0], Any) if is_json else _content(item, _Step())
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


def _json(file: Location, kind: type[T]) -> T:
    try:
        # Orbax writes NaN, which only the standard library's parser takes.
        return msgspec.convert(json.loads(file.read()), kind)
    except (FileNotFoundError, ValueError, RecursionError) as error:
        cause = "it is missing" if isinstance(error, OSError) else ascii(str(error)[:200])
        raise CorruptError(f"{file} is damaged: {cause}; use another copy") from error


class _Item:
    """The folder of one tree."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        described = TREE_METADATA in folder.names
        self._facts = facts = _json(folder / TREE_METADATA, _Tree) if described else _Tree({})
        if facts.custom_metadata == {"relume": MANIFEST} and MANIFEST not in folder.names:
            raise CorruptError(f"{folder / MANIFEST} is missing; use another copy")
        ocdbt = "manifest.ocdbt" in folder.names if facts.use_ocdbt is None else facts.use_ocdbt
        self._store = Store(folder.path, ocdbt=ocdbt, zarr3=bool(facts.use_zarr3))
        # Older releases left out the Zarr 3 chunks that are all zeros.
        sparse = bool(facts.use_zarr3) and not facts.store_array_data_equal_to_fill_value
        self._spec = {"fill_missing_data_reads": sparse}
        self._chunks = lru_cache(maxsize=4)(_StoredArray.read)

    def tree(self) -> Any:
        try:
            if TREE_METADATA in self._folder.names:
                return self._described_tree()
            return self._fill_placeholders(self._aggregate)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise CorruptError(
                f"{self._folder} is damaged: its files do not agree ({error!a}); use another copy"
            ) from error

    @cached_property
    def _aggregate(self) -> Any:
        if (file := self._folder / AGGREGATE).size() is None:
            raise CorruptError(f"{file} is missing; use another copy")
        return read_tree(file)

    def _fill_placeholders(self, node: Any) -> Any:
        if isinstance(node, dict):
            return {key: self._fill_placeholders(child) for key, child in node.items()}
        if isinstance(node, list | tuple):
            return type(node)(map(self._fill_placeholders, node))
        if isinstance(node, str) and node.startswith(_PLACEHOLDER):
            name = node.removeprefix(_PLACEHOLDER)
            return self._array(name, self._start_opening(name))
        return node

    def _described_tree(self) -> Any:
        entries = [*self._facts.tree_metadata.values()]
        names = [".".join(key.key for key in entry.key_metadata) for entry in entries]
        arrays = [
            name
            for name, entry in zip(names, entries, strict=True)
            if not entry.value_metadata.skip_deserialize
            and entry.value_metadata.value_type != "string"
        ]
        openings = {name: self._start_opening(name) for name in arrays}
        if len(openings) < len(arrays):
            name = Counter(arrays).most_common()[0][0]
            raise CorruptError(
                f"{self._folder} has two arrays that Orbax named {name!a}, so one overwrote the "
                "other; save them again under keys without dots"
            )
        root: dict[Any, Any] = {}
        for name, entry in zip(names, entries, strict=True):
            keys = [int(k.key) if k.key_type == _SEQUENCE else k.key for k in entry.key_metadata]
            node = root
            for key in keys[:-1]:
                node = node.setdefault(key, {})
            node.setdefault(keys[-1], self._value(name, entry, openings.get(name)))
        return _with_lists(root)

    def _value(self, name: str, entry: _Entry, opening: Any) -> object:
        kind = entry.value_metadata.value_type
        if opening is not None:
            array = self._array(name, opening)
            if kind == "jax.Array":
                array.framework = "jax"
                if algorithm := self._key_algorithms.get(name):
                    array.variant = KEY + algorithm
            return (
                array.get(array.boxes[0]).item() if kind == "scalar" and not array.shape else array
            )
        if kind in _EMPTY:
            return _EMPTY[kind]()
        if entry.value_metadata.skip_deserialize:
            return _dig(self._aggregate, [key.key for key in entry.key_metadata])
        pointer = [part.replace("~1", "/").replace("~0", "~") for part in name.split("/")]
        return _dig(self._strings, pointer)

    @cached_property
    def _strings(self) -> Any:
        return _json(self._folder / "_strings.json", dict)

    @cached_property
    def _key_algorithms(self) -> dict[str, str | None]:
        folder = self._folder / "array_metadatas"
        # Every process's file says the same of keys.
        listed = [_json(folder / name, dict)["array_metadatas"] for name in folder.names[:1]]
        facts = [entry["array_metadata"] for entries in listed for entry in entries]
        return {
            f["param_name"]: (f.get("ext_metadata") or {}).get("random_key_impl") for f in facts
        }

    def _start_opening(self, name: str) -> Any:
        with self._store.reading(name):
            return self._store.start_opening(name, self._spec, read=True)

    def _array(self, name: str, opening: Any) -> "_StoredArray":
        with self._store.reading(name):
            return _StoredArray(self._store, name, opening.result(), self._chunks)


def _dig(node: Any, keys: list[str]) -> Any:
    for key in keys:
        node = node[key if isinstance(node, dict) else int(key)]
    return node


def _with_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    children = {key: _with_lists(child) for key, child in node.items()}
    if children and children.keys() == {*range(len(children))}:
        return [children[index] for index in range(len(children))]
    return children


class _StoredArray(Array):
    def __init__(self, store: Store, name: str, array: Any, cached_read: Any) -> None:
        super().__init__(tuple(array.shape), array.dtype.numpy_dtype)
        self._store, self._name, self._array = store, name, array
        self._cached_read, self._lock = cached_read, Lock()

    def get(self, box: Box) -> NDArray[Any]:
        if box.shape == self.shape or (around := self._whole_chunks(box)) == box:
            return self.read(box)
        # A chunk is decompressed whole, and may be gigabytes, so it is kept for its other parts.
        with self._lock:
            values: NDArray[Any] = self._cached_read(self, around)[box.slices(around)]
        return values

    def read(self, box: Box) -> NDArray[Any]:
        with self._store.reading(self._name):
            values: NDArray[Any] = self._array[box.slices()].read().result()
        return values

    def _whole_chunks(self, box: Box) -> Box:
        chunk = np.array(self._array.chunk_layout.read_chunk.shape)
        start = np.array(box.offset) // chunk * chunk
        stop = np.minimum(-(-np.add(box.offset, box.shape) // chunk) * chunk, self.shape)
        return Box(tuple(start.tolist()), tuple((stop - start).tolist()))
