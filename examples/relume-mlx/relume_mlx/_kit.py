"""What the conformance suite tests this backend with. It uses MLX alone."""

from collections.abc import Collection, Mapping
from typing import Any

import ml_dtypes
import mlx.core as mx
import numpy as np
from mlx import nn, optimizers
from mlx.utils import tree_map
from numpy.typing import NDArray

_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64"


def _loss(model: nn.Module, hidden: mx.array) -> mx.array:
    for name in sorted(name for name, layer in model.items() if "weight" in layer):
        hidden = mx.tanh(hidden @ model[name].weight) * mx.random.bernoulli(0.75, hidden.shape)
    return hidden.square().mean()


def _training(model: nn.Module, optimizer: optimizers.Optimizer) -> dict[str, Any]:
    pending = tree_map(mx.zeros_like, model.trainable_parameters())
    return {"optimizer": optimizer, "pending": pending, "microbatches": 0}


def _schedule() -> Any:
    return optimizers.exponential_decay(0.05, 0.9)


class MlxKit:
    dtypes = (*_NAMES.split(), ml_dtypes.bfloat16)
    places = 1

    def array(self, values: NDArray[Any], place: int) -> mx.array:
        if values.ndim > 1 and not values.flags.c_contiguous:
            return self.array(values.T.copy(), place).T
        return mx.array(values.copy(), dtype=mx.float64 if values.dtype == np.float64 else None)

    def values(self, array: mx.array) -> NDArray[Any]:
        if not isinstance(array, mx.array):
            raise TypeError(f"a {type(array).__name__} is no array of MLX")
        if array.dtype == mx.bfloat16:
            return np.array(array.view(mx.uint16)).view(ml_dtypes.bfloat16)
        return np.array(array)

    def place(self, array: mx.array) -> object:
        return "unified memory"

    def objects(self, seed: int) -> list[Any]:
        return [mx.random.key(seed)]

    def observe(self, key: mx.array) -> object:
        return self.values(mx.random.uniform(shape=(2,), key=key))

    def seed(self, seed: int) -> None:
        mx.random.seed(seed)

    def draw(self) -> NDArray[Any]:
        return self.values(mx.random.uniform(shape=(3,)))

    def model(self, weights: Mapping[str, NDArray[Any]], frozen: Collection[str]) -> nn.Module:
        model, shared = nn.Module(), dict[int, nn.Module]()
        for name, values in weights.items():
            model[name] = layer = shared.setdefault(id(values), nn.Module())
            layer.weight = self.array(values, 0)
            if name in frozen:
                layer.freeze()
        return model

    def weights(self, model: nn.Module) -> dict[str, NDArray[Any]]:
        return {name: self.values(layer.weight) for name, layer in model.items()}

    def optimizer(self, model: nn.Module) -> dict[str, Any]:
        return _training(model, optimizers.Adam(_schedule()))

    def other_optimizers(self, model: nn.Module) -> list[dict[str, Any]]:
        others = [optimizers.Adam(_schedule(), bias_correction=True), optimizers.Adamax(0.05)]
        return [_training(model, optimizer) for optimizer in others]

    def step(self, model: nn.Module, training: Any, batch: NDArray[Any]) -> tuple[Any, Any]:
        _, gradients = nn.value_and_grad(model, _loss)(model, mx.array(batch))
        training["pending"] = tree_map(mx.add, training["pending"], gradients)
        training["microbatches"] += 1
        if training["microbatches"] % 2 == 0:
            training["optimizer"].update(model, training["pending"])
            training["pending"] = tree_map(mx.zeros_like, training["pending"])
        return model, training

    def structures(self, seed: int) -> list[Any]:
        mx.random.seed(seed)
        blocks = [nn.Sequential(nn.Linear(2, 2), nn.relu, nn.BatchNorm(2)) for _ in range(11)]
        model = nn.Sequential(*blocks)
        model.stem, model.scales = nn.Conv2d(1, 2, 3), (mx.random.normal((2,)), 2)
        model._table, model.norm = mx.random.normal((3,)), nn.LayerNorm(2, eps=0.5 + seed)
        model.weight, model.taps = mx.ones(2), {"near": [mx.ones(2), mx.ones(2)]}
        optimizer = optimizers.MultiOptimizer(
            [optimizers.Lion(0.1), optimizers.Adam(0.1)], [lambda name, _: "bias" in name]
        )
        batch = mx.random.normal((4, 2))
        optimizer.update(model, nn.value_and_grad(model, lambda: model(batch).square().sum())()[1])
        model.freeze(keys=["taps"] if seed else ["weight", "taps.near.1"], recurse=False)
        return [{"model": model, "optimizer": optimizer}]
