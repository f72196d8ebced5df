"""The states of optax. An `nnx.Optimizer` is a module like any other, which holds them."""

from typing import Any

from relume.plugin import Branch, Fields, Scope
from relume_jax._framework.trees import node_fields


def is_optax_state(value: object) -> bool:
    kind = type(value)
    return hasattr(kind, "_fields") and str(kind.__module__).startswith("optax.")


def describe_optax_state(state: Any) -> Branch:
    """Describe one of optax's named tuples, whose arrays are slots and so are never omitted."""

    def content(scope: Scope) -> Fields:
        # Some files, such as pickles, keep a named tuple's values without their names.
        by_position = isinstance(scope.saved, list | tuple)
        children = dict(enumerate(state)) if by_position else state._asdict()
        return node_fields(state, children, scope)

    # A tuple such as `LookaheadParams` holds parameters, and not slots.
    role: Any = "slot" if type(state).__name__.endswith("State") else None
    return Branch(content, lambda restored: type(state)(*restored.values()), role=role)
