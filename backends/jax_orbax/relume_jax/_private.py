"""Every use of a private part of JAX or Flax, and every fallback for their older releases."""

from collections.abc import Sequence
from typing import Any

import jax
from jax._src import core, distributed, mesh, tree_util
from jax._src.interpreters import pxla
from numpy.typing import NDArray


def assemble(
    shape: tuple[int, ...],
    dtype: Any,
    sharding: Any,
    shards: Sequence[NDArray[Any]],
    devices: Sequence[Any],
    *,
    weak: bool,
    committed: bool,
) -> Any:
    """Make an array from host shards. No public call can make one that is weakly typed."""
    kind = core.update_aval_with_sharding(core.ShapedArray(shape, dtype, weak_type=weak), sharding)
    return pxla.batched_device_put(kind, sharding, shards, devices, committed, enable_x64=True)


def shards_of(array: Any) -> Sequence[Any]:
    """Give an array's parts on this process's devices, or none if it has been deleted.

    `addressable_shards` makes a reference cycle, which would keep the memory until a collection.
    """
    return array._arrays or ()


def default_sharding() -> Any:
    return jax.sharding.SingleDeviceSharding(pxla.get_default_device())


def key_algorithm(dtype: Any) -> tuple[str, tuple[int, ...]]:
    """Give the name of a key dtype's algorithm, and the shape of one key's data."""
    return dtype._impl.name, tuple(dtype._impl.key_shape)


def key_dtype(algorithm: str) -> Any:
    """Give the dtype of an algorithm's keys, or raise ValueError if JAX does not know it."""
    # JAX 0.9 and older have no `jax.random.key_dtype`.
    return jax.eval_shape(lambda: jax.random.key(0, impl=algorithm)).dtype


def wrap_key(words: Any, dtype: Any) -> Any:
    # JAX 0.9 and older take no `dtype=`.
    if not hasattr(jax.random, "key_dtype"):
        return jax.random.wrap_key_data(words, impl=dtype._impl)
    return jax.random.wrap_key_data(words, dtype=dtype)


def current_mesh() -> Any:
    """Give the mesh of `jax.set_mesh`. JAX 0.7 has no `jax.sharding.get_mesh`."""
    return mesh.get_concrete_mesh()


def with_64_bits() -> Any:
    """Give the context in which JAX keeps 64-bit dtypes. In JAX 0.7 it is experimental."""
    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True)


def is_tree_node(kind: type) -> bool:
    if hasattr(jax.tree_util, "is_tree_node"):
        return bool(jax.tree_util.is_tree_node(kind))
    # JAX 0.9 and older have only the registry, which does not list named tuples.
    return kind in tree_util._registry or (issubclass(kind, tuple) and hasattr(kind, "_fields"))


def array_in(ref: Any) -> Any:
    """Give what a `jax.Ref` holds now. Indexing it would make a copy."""
    return ref._refs._buf


def coordination() -> tuple[Any, int, int]:
    """Give the coordination service's client, if any, and this process's rank and the job's size.

    The public calls for the last two initialise a backend.
    """
    state = distributed.global_state
    return state.client, state.process_id, state.num_processes


def is_nnx_bookkeeping(attribute: object) -> bool:
    return isinstance(attribute, str) and attribute.startswith("_pytree__")


def attributes(module: object) -> dict[str, Any]:
    # Flax 0.12.0 keeps a list's items under numbers, and later releases under their text.
    return {str(name): value for name, value in vars(module).items()}


def set_attribute(module: object, name: Any, value: object) -> None:
    """Replace an attribute, or an item of an NNX list, without the checks of an assignment."""
    held = vars(module)
    held[name if name in held else str(name)] = value


def flat_state_class() -> Any:
    # Flax 0.12.0 does not export it.
    from flax.nnx.statelib import FlatState

    return FlatState


def raw_value(variable: Any) -> Any:
    """Give what an NNX variable holds, without running its hooks."""
    # Flax 0.12.0 has a plain attribute, which later releases deprecate.
    return variable.get_raw_value() if _has_accessors(variable) else variable.raw_value


def set_raw_value(variable: Any, value: object) -> None:
    if _has_accessors(variable):
        variable.set_raw_value(value)
    else:
        variable.raw_value = value


def variable_class(variable: Any) -> type:
    """A hijax variable stands for one of another class. Flax 0.12.0 has none, and would warn."""
    kind: type = variable.type if _has_accessors(variable) else type(variable)
    return kind


def _has_accessors(variable: object) -> bool:
    return hasattr(type(variable), "get_raw_value")
