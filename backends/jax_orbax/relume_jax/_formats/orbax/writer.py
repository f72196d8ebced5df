"""Writes a record's natural tree with Orbax. What Orbax cannot hold is in the manifest alone."""

import json
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath  # type: ignore[import-untyped]
from numpy.typing import NDArray

from relume.plugin import Array, Box, Leaf, Record, materialise, spell
from relume_jax._formats.orbax.zarr import Writer
from relume_jax._formats.specs import MANIFEST, STEP_METADATA
from relume_jax._variants import KEY

_KINDS: dict[str, tuple[type, ...]] = {
    "np.ndarray": (Leaf, np.ndarray),
    "scalar": (int, float, np.number, np.bool_),
    "string": (str,),
}
_LONGEST_LIST = 1024
"""Orbax makes an array of each number, so a longer list of them becomes one array."""


def write_tree(folder: Path, record: Record) -> dict[str, str]:
    """Write all the stored leaves, and give Orbax's name for each."""
    stored = {*record.stored}
    tree = _adapt(materialise(record.tree, lambda leaf: leaf if leaf in stored else None), "")
    if not (isinstance(tree, dict | list | tuple) and tree):
        tree = {"value": tree}
    values = _Values(Writer(str(folder)))
    began = time.time_ns()
    handler_name = _save_with_orbax(folder, tree, values)
    # A leaf that has no place in Orbax's tree is stored under a name that only the manifest knows.
    for number, leaf in enumerate(record.stored):
        if leaf.name not in values.names:
            values.add(f"{MANIFEST}/{number}", leaf)
    values.writer.commit()
    _write_step_files(folder, handler_name, began)
    values.write_json_files(folder)
    return values.names


def _save_with_orbax(folder: Path, tree: Any, values: "_Values") -> str:
    """Have Orbax describe the tree and name its values. Give the name of the handler that did."""
    registry = ocp.type_handlers.create_type_handler_registry(
        *((kind, _TypeAdapter(values, name)) for name, kinds in _KINDS.items() for kind in kinds),
        (jax.Array, ocp.type_handlers.ArrayHandler()),  # Unused, but Orbax warns without it.
    )
    # A Checkpointer would wait for the job's other processes, and put Orbax's count of operations
    # out of step with theirs. Its handler does neither.
    rank = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=rank, active_processes={rank})
    handler = ocp.PyTreeCheckpointHandler(
        type_handler_registry=registry, multiprocessing_options=alone
    )
    try:
        args = ocp.args.PyTreeSave(tree, custom_metadata={"relume": MANIFEST})
        handler.save(epath.Path(folder), args=args)
    finally:
        handler.close()
    return str(handler.typestr())


def _write_step_files(folder: Path, handler_name: str, began: int) -> None:
    """Write the files with which a Checkpointer marks a save as finished."""
    step = {
        "item_handlers": handler_name,
        "custom_metadata": {},
        "init_timestamp_nsecs": began,
        "commit_timestamp_nsecs": time.time_ns(),
    }
    (folder / STEP_METADATA).write_text(json.dumps(step))
    (folder / "commit_success.txt").write_text("Checkpoint commit was successful")


def _adapt(node: Any, name: str) -> Any:
    """Give the nearest thing that Orbax can hold under this dotted name, or else None."""
    if isinstance(node, dict):
        keys = _distinct_keys(node)
        return {keys[key]: _adapt(child, f"{name}.{keys[key]}") for key, child in node.items()}
    if isinstance(node, list | tuple | deque):
        if len(node) > _LONGEST_LIST and all(isinstance(item, int | float) for item in node):
            return _adapt(np.array(node), name)
        items = [_adapt(item, f"{name}.{index}") for index, item in enumerate(node)]
        return tuple(items) if isinstance(node, tuple) else items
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


class _Values:
    """Takes each value that Orbax hands over, under the name that Orbax chose.

    Arrays go to `writer` at once. Strings, and the algorithms of random keys, are kept until
    `write_json_files`.
    """

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.names: dict[str, str] = {}
        """Orbax's name for each leaf written so far."""
        self._strings: dict[str, str] = {}
        self._random_keys: list[object] = []

    def add(self, name: str, value: Any) -> None:
        if isinstance(value, str):
            self._strings[name] = value
            return
        if not isinstance(value, Leaf):
            self.writer.write(name, _HostArray(np.asarray(value)))
            return
        assert value.array
        self.names[value.name] = name
        self.writer.write(name, value.array)
        if value.framework == "jax" and value.variant.startswith(KEY):
            facts = {"param_name": name, "write_shape": value.shape, "chunk_shape": value.shape}
            algorithm = {"random_key_impl": value.variant.removeprefix(KEY)}
            self._random_keys.append({"array_metadata": facts | {"ext_metadata": algorithm}})

    def write_json_files(self, folder: Path) -> None:
        if self._strings:
            (folder / "_strings.json").write_text(json.dumps(self._strings))
        if self._random_keys:
            (folder / "array_metadatas").mkdir()
            listing = json.dumps({"array_metadatas": self._random_keys})
            (folder / "array_metadatas/process_0").write_text(listing)


class _HostArray(Array):
    """A number or a small NumPy array, in the form that `Writer` takes."""

    def __init__(self, values: NDArray[Any]) -> None:
        super().__init__(values.shape, values.dtype, values)

    def get(self, box: Box) -> NDArray[Any]:
        values: NDArray[Any] = self.value[box.slices()]
        return values


class _TypeAdapter(ocp.type_handlers.TypeHandler):  # type: ignore[misc]
    """Passes the values of one type from Orbax to `_Values`.

    Orbax's own type handlers need all arrays in memory, and write on process 0 alone.
    """

    def __init__(self, values: _Values, name: str) -> None:
        self._values, self._name = values, name

    def typestr(self) -> str:
        return self._name

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> Any:
        for value, info in zip(values, infos, strict=True):
            self._values.add(info.name, value)
        return []

    async def metadata(self, infos: Sequence[Any]) -> Any:
        raise NotImplementedError

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> Any:
        raise NotImplementedError
