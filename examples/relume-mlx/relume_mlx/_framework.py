"""Says what each of MLX's objects is."""

import mlx.core as mx
from mlx import nn
from mlx.optimizers import Optimizer

from relume.plugin import Array, Branch, Fields, Leaf, Stage
from relume_mlx._arrays import MlxArray, new_array, numpy_dtype
from relume_mlx._modules import describe_module
from relume_mlx._optimizers import describe_optimizer


class MlxFramework:
    def describe(self, value: object) -> Array | Branch | None:
        if isinstance(value, mx.array):
            return MlxArray(value.shape, numpy_dtype(value), value)
        if isinstance(value, nn.Module):
            return describe_module(value)
        if isinstance(value, Optimizer):
            return describe_optimizer(value)
        return None

    def create(self, leaf: Leaf) -> Array:
        return new_array(leaf)

    def random_state(self) -> Branch:
        # The generator is one key, whose two words are the halves of the seed that makes it.
        high, low = mx.random.state[0].tolist()
        return Branch(
            lambda scope: Fields(seed=high << 32 | low),
            lambda restored: mx.random.seed(restored["seed"]),
            Stage.RANDOM,
        )
