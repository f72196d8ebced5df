"""What the conformance suite tests this backend with."""

import os
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

# JAX and Orbax would otherwise ask a cloud's metadata server what machine this is.
os.environ.update(TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true")

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint  # noqa: F401  A save imports it, which each forked process would repeat.
from flax import nnx, serialization
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

_COMMON_DTYPES = "bool uint8 uint16 uint32 int8 int16 int32 float16 float32 complex64 bfloat16"
_NARROW_DTYPES = (
    "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn int4 "
    "uint4"
)
# The options of a plain transformation are in its closure, where no checkpoint sees them.
_ADAM = partial(optax.inject_hyperparams(optax.adam), optax.linear_schedule(0.05, 0.01, 5))
# Each is made once, since a step is compiled anew for each such object.
_ACCUMULATING_ADAM = optax.MultiSteps(_ADAM(), 2)
_OTHERS = [
    optax.MultiSteps(_ADAM(b1=0.5), 2),
    optax.MultiSteps(optax.inject_hyperparams(optax.lion)(0.05), 2),
]


def _dtypes(names: str) -> tuple[np.dtype[Any], ...]:
    return tuple(np.dtype(getattr(jnp, name)) for name in names.split())


def _simulate_devices() -> None:
    jax.config.update("jax_num_cpu_devices", 2)


class _Frozen(nnx.Variable):  # type: ignore[misc]
    """A weight that is not an `nnx.Param`, and so does not train."""


class _Model(nnx.Module):  # type: ignore[misc]
    """A chain of matrices with dropout, so that each step uses a random stream."""

    def __init__(self, parameters: dict[str, Any], seed: int) -> None:
        self.layers = nnx.data(parameters)
        self.dropout = nnx.Dropout(0.25, rngs=nnx.Rngs(dropout=seed))

    def loss(self, hidden: Any) -> Any:
        for name in sorted(self.layers):
            hidden = self.dropout(jnp.tanh(hidden @ self.layers[name][...]))
        return jnp.square(hidden).mean()


@nnx.jit  # type: ignore[untyped-decorator]
def _train(model: _Model, optimizer: Any, batch: Any) -> None:
    optimizer.update(model, nnx.grad(_Model.loss)(model, batch))


class JaxKit:
    """Arrays on each kind of sharding, and an NNX model. It keeps the seed for the next model."""

    dtypes = _dtypes(f"{_COMMON_DTYPES} {_NARROW_DTYPES}")

    def __init__(self) -> None:
        _simulate_devices()
        # Compiling is most of a run, and each program is used only a few times.
        jax.config.update("jax_disable_most_optimizations", True)
        devices = jax.local_devices()
        # None leaves an array uncommitted.
        self._places = [None, *devices[:2]]
        if len(devices) > 1:
            replicated = NamedSharding(Mesh(devices, ("all",)), PartitionSpec())
            self._places.append(replicated)
        self.places, self._seed = len(self._places), 0

    def array(self, values: NDArray[Any], place: int) -> Any:
        return jax.device_put(values.copy(), self._places[place])

    def values(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.block_until_ready())

    def place(self, array: Any) -> object:
        return array.sharding, array.committed

    def objects(self, seed: int) -> list[Any]:
        return [jax.random.key(seed), jax.random.key(seed, impl="rbg"), nnx.Rngs(seed)]

    def observe(self, value: Any) -> object:
        return np.asarray(jax.random.bits(value() if callable(value) else value, (2,)))

    def seed(self, seed: int) -> None:
        self._seed = seed

    def model(self, weights: Mapping[str, NDArray[Any]], frozen: Collection[str]) -> _Model:
        parameters, shared = {}, dict[int, Any]()
        for name, values in weights.items():
            variable = (_Frozen if name in frozen else nnx.Param)(self.array(values, 0))
            parameters[name] = shared.setdefault(id(values), variable)
        return _Model(parameters, self._seed)

    def weights(self, model: _Model) -> dict[str, NDArray[Any]]:
        return {name: self.values(variable[...]) for name, variable in model.layers.items()}

    def optimizer(self, model: _Model) -> Any:
        return nnx.Optimizer(model, _ACCUMULATING_ADAM, wrt=nnx.Param)

    def other_optimizers(self, model: _Model) -> list[Any]:
        return [nnx.Optimizer(model, other, wrt=nnx.Param) for other in _OTHERS]

    def structures(self, seed: int) -> list[Any]:
        rngs = nnx.Rngs(seed)
        layers = [nnx.Linear(2, 2, rngs=rngs) for _ in range(11)]
        model = nnx.Sequential(nnx.Sequential(*layers), nnx.BatchNorm(2, rngs=rngs))
        model(jnp.eye(2))
        return [model]

    def step(self, model: _Model, optimizer: Any, batch: NDArray[Any]) -> tuple[Any, Any]:
        _train(model, optimizer, batch)
        return model, optimizer

    def shard(self, values: NDArray[Any], axis: int | None) -> Any:
        """Split over as many of the mesh's axes as divide the side, since JAX's shards are even."""
        mesh = Mesh(np.reshape(jax.devices(), (jax.process_count(), -1)), ("process", "device"))
        spec: list[Any] = [None] * values.ndim
        if axis is not None and values.shape[axis] % jax.process_count() == 0:
            spec[axis] = "process" if values.shape[axis] % mesh.size else mesh.axis_names
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        return jax.make_array_from_callback(values.shape, sharding, lambda at: values[at].copy())

    def shards(self, array: Any) -> list[tuple[list[int], NDArray[Any]]]:
        return [
            ([part.start or 0 for part in shard.index], self.values(shard.data))
            for shard in array.addressable_shards
        ]

    def abstract(self, array: Any) -> Any:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)

    def freed(self, array: Any) -> bool:
        return bool(array.is_deleted())


class JaxGroupKit:
    """Joins this process to a `jax.distributed` job on the loopback address."""

    def join(self, rank: int, size: int, ports: Sequence[int]) -> None:
        _simulate_devices()
        jax.config.update("jax_platforms", "cpu")
        address = f"127.0.0.1:{ports[0]}"
        jax.distributed.initialize(
            coordinator_address=address,
            num_processes=size,
            process_id=rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )

    def total(self, number: int) -> int:
        return int(multihost_utils.process_allgather(np.int32(number)).sum())


class FlaxKit:
    """Has Flax itself write the files that the `flax` format must read."""

    dtypes = _dtypes(f"{_COMMON_DTYPES} int64")

    def write(self, folder: Path, arrays: Sequence[NDArray[Any]]) -> tuple[Path, list[str]]:
        params = {f"array_{index}": array for index, array in enumerate(arrays)}
        path = folder / "checkpoint"
        path.write_bytes(serialization.to_bytes({"params": params}))
        return path, [f"params/{name}" for name in params]
