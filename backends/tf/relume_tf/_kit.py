"""What the conformance suite tests this backend with."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

# TensorFlow and the JAX that it imports would otherwise ask a cloud's metadata server.
os.environ.update(TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true", KERAS_BACKEND="tensorflow")

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

_KERAS_NAMES = "bool uint8 uint16 uint32 int8 int16 int32 int64 float16 float32 float64 bfloat16"
_NAMES = f"{_KERAS_NAMES} uint64 complex64 complex128 float8_e4m3fn float8_e5m2"


def _dtypes(names: str) -> list[np.dtype[Any]]:
    return [np.dtype(tf.as_dtype(name).as_numpy_dtype) for name in names.split()]


@cache
def _devices() -> list[str]:
    two = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], two)
    return [device.name for device in tf.config.list_logical_devices()]


def _gradients(parameters: dict[str, Any], batch: Any, watched: Any) -> Any:
    """Eager dropout is slow, so it is applied only to the batch, where it affects each gradient."""
    with tf.GradientTape() as tape:
        for name in sorted(parameters):
            batch = tf.tanh(tf.matmul(batch, parameters[name]))
        loss = tf.reduce_mean(tf.square(batch))
    return tape.gradient(loss, watched)


class TensorFlowKit:
    """Tensors and variables on each device, in a `tf.Module` with a hand-written optimizer."""

    dtypes = _dtypes(_NAMES)

    def __init__(self) -> None:
        self._places = [(device, kind) for device in _devices() for kind in ("tensor", "variable")]
        self.places = len(self._places)

    def array(self, values: NDArray[Any], place: int) -> Any:
        device, kind = self._places[place]
        with tf.device(device):
            tensor = tf.constant(values.copy())
            return tensor if kind == "tensor" else tf.Variable(tensor)

    def values(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.numpy())

    def place(self, array: Any) -> object:
        return array.device, type(array)

    def objects(self, seed: int) -> list[Any]:
        items = iter(tf.data.Dataset.range(100))
        for _ in range(seed % 7):
            next(items)
        return [tf.random.Generator.from_seed(seed), items, tf.constant([str(seed)])]

    def observe(self, value: Any) -> object:
        if isinstance(value, tf.random.Generator):
            return value.normal([3]).numpy()
        return value.numpy().tolist() if tf.is_tensor(value) else int(next(value))

    def seed(self, seed: int) -> None:
        tf.random.get_global_generator().reset_from_seed(seed)

    def model(self, weights: Mapping[str, NDArray[Any]], frozen: Collection[str]) -> Any:
        model, shared = tf.Module(), dict[int, Any]()
        model.layers = {
            name: shared.setdefault(id(values), tf.Variable(values, trainable=name not in frozen))
            for name, values in weights.items()
        }
        return model

    def weights(self, model: Any) -> dict[str, NDArray[Any]]:
        return {name: self.values(variable) for name, variable in model.layers.items()}

    def optimizer(self, model: Any, decay: float = 0.9) -> Any:
        optimizer = tf.Module()
        optimizer.decay = tf.Variable(decay)
        training = {name: weight for name, weight in model.layers.items() if weight.trainable}
        optimizer.moments = {name: tf.Variable(0 * weight) for name, weight in training.items()}
        optimizer.microbatches = tf.Variable(0)
        return optimizer

    def other_optimizers(self, model: Any) -> list[Any]:
        with_more_slots = self.optimizer(model)
        with_more_slots.peaks = {name: tf.Variable(0.0) for name in with_more_slots.moments}
        return [self.optimizer(model, decay=0.5), with_more_slots]

    def structures(self, seed: int) -> list[Any]:
        def layer(number: int) -> Any:
            return self.model({"mean": np.array([seed, number], np.float32)}, frozen=["mean"])

        model = layer(0)
        model.blocks = [{"inner": layer(number)} for number in range(1, 12)]
        return [model]

    def step(self, model: Any, optimizer: Any, batch: NDArray[Any]) -> tuple[Any, Any]:
        noise = tf.random.get_global_generator().uniform(batch.shape)
        dropped = tf.constant(batch) * tf.cast(noise > 0.25, batch.dtype)
        watched = {name: model.layers[name] for name in optimizer.moments}
        due = optimizer.microbatches.assign_add(1).numpy() % 2 == 0
        for name, gradient in _gradients(model.layers, dropped, watched).items():
            moment = optimizer.moments[name]
            moment.assign(optimizer.decay * moment + gradient)
            if due:
                watched[name].assign_sub(0.1 * moment)
        return model, optimizer

    def draw(self) -> NDArray[Any]:
        return self.values(tf.random.get_global_generator().normal([3]))


class _Holder(keras.layers.Layer):  # type: ignore[misc]
    """A layer that has these arrays as its weights, and does nothing."""

    def __init__(self, arrays: Sequence[NDArray[Any]], trainable: bool = True) -> None:
        super().__init__()
        for array in arrays:
            held = self.add_weight(shape=array.shape, dtype=array.dtype.name, initializer="zeros")
            held.assign(array)
        self.trainable, self.built = trainable, True


class _Network(keras.Model):  # type: ignore[misc]
    """A model of named layers, with dropout so that each step uses a seed generator."""

    def __init__(self, holders: dict[str, _Holder]) -> None:
        super().__init__()
        self.holders, self.dropout, self.built = holders, keras.layers.Dropout(0.25), True


class KerasKit:
    """Keras variables on each device, in a Keras model with an accumulating Adam."""

    dtypes = _dtypes(_KERAS_NAMES)

    def __init__(self) -> None:
        self.places = len(_devices())

    def array(self, values: NDArray[Any], place: int) -> Any:
        with tf.device(_devices()[place]):
            return keras.Variable(tf.constant(values.copy()), dtype=values.dtype.name)

    def values(self, array: Any) -> NDArray[Any]:
        native = array.value if isinstance(array, keras.Variable) else array
        return np.asarray(tf.convert_to_tensor(native).numpy())

    def place(self, array: Any) -> object:
        return array.value.device

    def objects(self, seed: int) -> list[Any]:
        metric = keras.metrics.Mean()
        metric.update_state(float(seed))
        return [keras.random.SeedGenerator(seed), metric]

    def observe(self, value: Any) -> object:
        is_metric = isinstance(value, keras.metrics.Metric)
        return (value.result() if is_metric else keras.random.normal((3,), seed=value)).numpy()

    def seed(self, seed: int) -> None:
        keras.utils.set_random_seed(seed)

    def model(self, weights: Mapping[str, NDArray[Any]], frozen: Collection[str]) -> _Network:
        holders, shared = {}, dict[int, _Holder]()
        for name, values in weights.items():
            holders[name] = shared.setdefault(id(values), _Holder([values], name not in frozen))
        return _Network(holders)

    def weights(self, model: _Network) -> dict[str, NDArray[Any]]:
        return {name: self.values(holder.weights[0]) for name, holder in model.holders.items()}

    def optimizer(self, model: _Network) -> Any:
        return keras.optimizers.Adam(0.05, gradient_accumulation_steps=2)

    def other_optimizers(self, model: _Network) -> list[Any]:
        kinds = [partial(keras.optimizers.Adam, beta_1=0.5), keras.optimizers.Adamax]
        return [kind(0.05, gradient_accumulation_steps=2) for kind in kinds]

    def structures(self, seed: int) -> list[Any]:
        keras.utils.set_random_seed(seed)
        layers = keras.Sequential([keras.layers.Dense(2) for _ in range(11)])
        last = keras.layers.BatchNormalization(epsilon=0.5 + seed)
        model = keras.Sequential([keras.Input((2,)), layers, last])
        layers.layers[seed].trainable = False
        model(tf.eye(2), training=True)
        return [model]

    def step(self, model: _Network, optimizer: Any, batch: NDArray[Any]) -> tuple[Any, Any]:
        dropped = model.dropout(batch, training=True)
        parameters = {name: holder.weights[0] for name, holder in model.holders.items()}
        watched = model.trainable_variables
        optimizer.apply(_gradients(parameters, dropped, watched), watched)
        return model, optimizer

    def draw(self) -> NDArray[Any]:
        return self.values(keras.random.normal((3,)))


class KerasFileKit:
    """Has Keras itself write the files that the `keras` format must read."""

    dtypes = _dtypes("bool uint8 int8 int32 int64 float16 float32 float64 bfloat16")

    def write(self, folder: Path, arrays: Sequence[NDArray[Any]]) -> tuple[Path, list[str]]:
        model = keras.Model()
        model.holder, model.built = _Holder(arrays), True
        path = folder / "model.weights.h5"
        model.save_weights(path)
        return path, [f"holder/vars/{index}" for index in range(len(arrays))]


class TensorFlowGroupKit:
    """Joins this process to a MultiWorkerMirroredStrategy, and owns that strategy."""

    listens_everywhere = True
    """TensorFlow's server takes only the port from its address in the cluster."""

    def join(self, rank: int, size: int, ports: Sequence[int]) -> None:
        cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
        task = {"type": "worker", "index": rank}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
        self._strategy = tf.distribute.MultiWorkerMirroredStrategy()

    def total(self, number: int) -> int:
        per_replica = self._strategy.run(lambda: tf.constant(number))
        return int(self._strategy.reduce("SUM", per_replica, axis=None))
