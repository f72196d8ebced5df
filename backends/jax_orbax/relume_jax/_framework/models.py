"""Flax NNX: variables, and the modules, optimizers, `Rngs` and `State`s that hold them."""

from typing import Any

import jax
from flax import nnx

from relume.plugin import Branch, Fields, Scope, dig, nest
from relume_jax import _private
from relume_jax._framework.arrays import HeldArray, RefArray, require_values
from relume_jax._framework.trees import describe_box, flatten

_ARRAYS = (jax.Array, jax.ShapeDtypeStruct)


def describe_nnx(value: Any) -> Branch | None:
    if isinstance(value, nnx.Variable):
        return _variable(value)
    if isinstance(value, nnx.Pytree):
        return _module(value, ancestors=())
    if isinstance(value, nnx.State):
        return _state(value)
    if isinstance(value, nnx.FlatState):
        return _flat_state(value)
    return None


def _state(state: Any) -> Branch:
    mapping = state.raw_mapping

    def rebuild(restored: Any) -> object:
        # The core fills the mapping in place, or copies it if it stands twice in the target.
        return state if restored is mapping else type(state)(restored)

    return Branch(lambda scope: mapping, rebuild)


def _flat_state(state: Any) -> Branch:
    """Describe it by the paths that it lists, since as a pytree it has only positions."""

    def rebuild(restored: Any) -> object:
        return type(state)([(keys, dig(restored, keys)) for keys in state.paths], sort=False)

    return Branch(lambda scope: nest(state), rebuild)


def _variable(variable: Any) -> Branch:
    role, trainable = _role_and_trainable(variable)

    # Raw values bypass a variable's hooks, which would otherwise be applied twice.
    def content(scope: Scope) -> object:
        raw = variable.get_raw_value()
        if isinstance(raw, _ARRAYS):
            require_values(raw, scope)
            array: Any = HeldArray(variable, raw, variable.set_raw_value)
        elif isinstance(raw, jax.Ref):
            array = RefArray(raw)
        else:
            return raw
        array.role, array.trainable = role, trainable
        return array

    def rebuild(restored: object) -> object:
        # An array has put itself in the variable by now. A plain value, such as a count, has not.
        if restored is not variable and not isinstance(restored, HeldArray | RefArray):
            variable.set_raw_value(restored)
        return variable

    return describe_box(content, rebuild, role)


def _role_and_trainable(variable: Any) -> tuple[Any, bool | None]:
    if issubclass(variable.type, nnx.OptState):
        return "slot", None
    if (marked := variable.get_metadata("trainable", None)) is not None:
        return "parameter", bool(marked)
    if issubclass(variable.type, nnx.Param):
        return "parameter", True
    return "buffer", False


def _module(module: Any, ancestors: tuple[int, ...]) -> Branch:
    ancestors = (*ancestors, id(module))
    parts: dict[Any, Any] = {}

    def content(scope: Scope) -> Fields:
        for name, value in _attributes(module).items():
            if isinstance(value, nnx.Pytree):
                # A reference back to an enclosing module holds nothing new.
                if id(value) not in ancestors:
                    parts[name] = _module(value, ancestors)
            elif isinstance(value, _ARRAYS):
                require_values(value, scope)
                parts[name] = _attribute_array(module, name, value)
            # With `None` as a part, a layer built without a bias would accept a saved one.
            elif value is not None and not _is_code(value):
                parts[name] = _without_code(value)
        fields = Fields(parts)
        fields.kind = f"{type(module).__module__}:{type(module).__qualname__}"
        return fields

    def rebuild(restored: Fields) -> object:
        for name, part in parts.items():
            if restored[name] is not part and not isinstance(part, HeldArray):
                vars(module)[str(name)] = restored[name]
        return module

    return Branch(content, rebuild, role="buffer")


def _attribute_array(module: Any, name: object, value: Any) -> HeldArray:
    """Describe an array that a module holds with no variable around it."""

    def assign(restored: Any) -> None:
        vars(module)[str(name)] = restored

    array = HeldArray(module, value, assign)
    array.storage = id(module), name
    return array


def _attributes(module: Any) -> dict[Any, Any]:
    """Give the attributes that NNX counts as data, and not as static."""
    if jax.tree_util.is_tree_node(type(module)):
        found, _ = flatten(module)
    else:
        found = {k: v for k, v in vars(module).items() if any(map(nnx.is_data, _leaves(v)))}
    return {name: value for name, value in found.items() if not _private.is_nnx_bookkeeping(name)}


def _leaves(tree: object) -> list[Any]:
    """Give a pytree's leaves, counting each variable and each module as one."""
    return list(jax.tree.leaves(tree, _is_nnx))


def _is_nnx(value: object) -> bool:
    return isinstance(value, (nnx.Variable, nnx.Pytree))


def _is_code(value: object) -> bool:
    return callable(value) and not _is_nnx(value) and not jax.tree_util.is_tree_node(type(value))


def _without_code(value: Any) -> object:
    """Leave out the functions in a container, such as the activations in a list of layers."""
    if _is_nnx(value) or not any(map(_is_code, _leaves(value))):
        return value
    children, structure = flatten(value)
    parts = {name: _without_code(child) for name, child in children.items() if not _is_code(child)}

    def rebuild(restored: Fields) -> object:
        changed = {name: restored[name] for name in parts if restored[name] is not parts[name]}
        return structure.unflatten([*(children | changed).values()]) if changed else value

    return Branch(lambda scope: Fields(parts), rebuild)
