"""Tells the kinds of JAX object apart. Flax is used only if the program has imported it."""

import sys
from typing import Any

import jax

from relume.plugin import Array, Branch, Leaf
from relume_jax import _private
from relume_jax._framework import arrays, optimizers, trees


class JaxFramework:
    """Passes each object to the module that describes its kind. It holds no state."""

    def describe(self, value: Any) -> Array | Branch | None:
        if isinstance(value, (jax.Array, jax.ShapeDtypeStruct)):
            return arrays.describe_array(value)
        if isinstance(value, jax.Ref):
            return arrays.RefArray(value)
        if described := _describe_flax(value):
            return described
        if optimizers.is_optax_state(value):
            return optimizers.describe_optax_state(value)
        kind = type(value)
        # A `state_dict` may hold more than the node's children, so the core uses that instead.
        if _private.is_tree_node(kind) and not hasattr(kind, "load_state_dict"):
            return trees.describe_node(value)
        return None

    def create(self, leaf: Leaf) -> Array:
        return arrays.create(leaf)

    def random_state(self) -> None:
        """JAX has no global generator: its keys are in the state."""


def _describe_flax(value: Any) -> Branch | None:
    if "flax.nnx" in sys.modules:
        from relume_jax._framework.models import describe_nnx

        if described := describe_nnx(value):
            return described
    if core := sys.modules.get("flax.core"):
        if isinstance(value, core.FrozenDict):
            return trees.describe_frozen_dict(value)
        if isinstance(value, core.meta.Partitioned):
            return trees.describe_box(lambda scope: value.value, value.replace_boxed)
    return None
