"""Every use of a private part of JAX or Flax."""

from collections.abc import Sequence
from typing import Any

import jax
from jax._src import core, distributed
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
