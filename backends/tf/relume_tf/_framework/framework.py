"""The two frameworks. Keras is one of its own, because it may run without TensorFlow."""

from typing import Any

from relume import UnsupportedError
from relume.plugin import Array, Branch, Leaf, describe
from relume_tf._framework import random
from relume_tf._framework.kinds import Kind, kind_of
from relume_tf._framework.models import describe_model
from relume_tf._framework.optimizers import describe_optimizer
from relume_tf._framework.variables import describe_variable


class KerasFramework:
    """Describes the objects of Keras 3, on any of its backends. It holds no state."""

    def describe(self, value: object) -> Array | Branch | None:
        return _describe_variable_or_owner(value)

    def create(self, leaf: Leaf) -> Array:
        import keras

        # The framework on which Keras runs makes the array.
        example = describe(keras.ops.zeros(()))
        assert isinstance(example, Array)
        return example.like(leaf)

    def random_state(self) -> object:
        return random.keras_state()


class TensorFlowFramework:
    """Describes the objects of TensorFlow and tf_keras. It holds no state."""

    def describe(self, value: Any) -> Array | Branch | None:
        kind = kind_of(value)
        if kind not in (None, Kind.RESOURCE):
            return _describe_variable_or_owner(value)

        # This module must import without TensorFlow, for the sake of `KerasFramework`.
        import tensorflow as tf

        from relume_tf._framework import arrays, iterators, resources

        if kind is None and isinstance(value, tf.Tensor):
            if tf.is_symbolic_tensor(value):
                raise UnsupportedError("this tensor has no value; call relume outside tf.function")
            is_text = value.dtype == tf.string
            return resources.describe_text(value) if is_text else arrays.Tensor(value)
        if kind is None:
            return resources.describe_composite(value)
        if isinstance(value, tf.random.Generator):
            return random.describe_generator(value)
        if hasattr(value, "export"):
            return resources.describe_table(value)
        return iterators.describe_iterator(value)

    def create(self, leaf: Leaf) -> Array:
        from relume_tf._framework.arrays import NewTensor

        return NewTensor(leaf.shape, leaf.dtype, "")

    def random_state(self) -> object:
        return random.tensorflow_state()


def _describe_variable_or_owner(value: object) -> Array | Branch | None:
    kind = kind_of(value)
    if kind is Kind.VARIABLE:
        return describe_variable(value)
    if kind is Kind.OPTIMIZER:
        return describe_optimizer(value)
    return None if kind in (None, Kind.RESOURCE) else describe_model(value)
