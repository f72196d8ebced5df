"""Has Orbax itself describe a tree. It is given no values to write."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath  # type: ignore[import-untyped]

from relume.plugin import Leaf
from relume_jax._formats.orbax.adapt import named_values
from relume_jax._variants import KEY

KEYS_FOLDER = "array_metadatas"
TREE_HANDLER: str = ocp.PyTreeCheckpointHandler.typestr()
JSON_HANDLER: str = ocp.JsonCheckpointHandler.typestr()

_KINDS: dict[str, tuple[type, ...]] = {
    "np.ndarray": (Leaf, np.ndarray),
    "scalar": (int, float, np.number, np.bool_),
    "string": (str,),
}


def describe(folder: Path, tree: Any, custom_metadata: dict[str, str] | None = None) -> None:
    """Write all of a tree's files but those that hold its arrays."""
    registry = ocp.type_handlers.create_type_handler_registry(
        *((kind, _NameOnly(name)) for name, kinds in _KINDS.items() for kind in kinds),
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
        args = ocp.args.PyTreeSave(tree, custom_metadata=custom_metadata)
        handler.save(epath.Path(folder), args=args)
    finally:
        handler.close()
    values = dict(named_values(tree))
    if strings := {name: value for name, value in values.items() if isinstance(value, str)}:
        (folder / "_strings.json").write_text(json.dumps(strings))
    if keys := [_random_key(name, value) for name, value in values.items() if _is_key(value)]:
        (folder / KEYS_FOLDER).mkdir()
        (folder / KEYS_FOLDER / "process_0").write_text(json.dumps({KEYS_FOLDER: keys}))


def _is_key(value: object) -> bool:
    return isinstance(value, Leaf) and value.framework == "jax" and value.variant.startswith(KEY)


def _random_key(name: str, leaf: Leaf) -> dict[str, Any]:
    facts = {"param_name": name, "write_shape": leaf.shape, "chunk_shape": leaf.shape}
    algorithm = {"random_key_impl": leaf.variant.removeprefix(KEY)}
    return {"array_metadata": facts | {"ext_metadata": algorithm}}


class _NameOnly(ocp.type_handlers.TypeHandler):  # type: ignore[misc]
    """Tells Orbax the name of a type, and writes nothing.

    Orbax's own type handlers need all arrays in memory, and JAX's own idea of the job.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def typestr(self) -> str:
        return self._name

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> Any:
        return []

    async def metadata(self, infos: Sequence[Any]) -> Any:
        raise NotImplementedError

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> Any:
        raise NotImplementedError
