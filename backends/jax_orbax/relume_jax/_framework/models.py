"""Flax NNX: variables, and the modules, optimizers, `Rngs` and `State`s that hold them."""

from functools import partial
from types import ModuleType
from typing import Any

import jax
import numpy as np
from flax import nnx

from relume.plugin import Branch, Fields, Scope, dig, nest
from relume_jax import _private
from relume_jax._framework.arrays import HeldArray, RefArray, require_values
from relume_jax._framework.attributes import (
    attributes_of,
    is_function,
    is_generator,
    is_setting,
    notes_on,
)
from relume_jax._framework.trees import describe_box, flatten
from relume_jax._framework.wrt import CounterArray, ParamArray, is_left_to_optimizers, notes_on_wrt

_ARRAYS = (jax.Array, jax.ShapeDtypeStruct)
_FLAT_STATE = _private.flat_state_class()
_MODES = frozenset({"deterministic", "use_running_average", "decode", "train", "training"})
"""The attributes that tell training from evaluation, and so are no state."""
_CONFIGURATION = frozenset({"args", "cfg", "config", "hparams"})
"""The whole program shares these, with options that have nothing to do with the model."""
_PLAIN_DEPTH = 3
"""How many plain objects deep a module's static attributes are searched for state."""


def describe_nnx(value: Any) -> Branch | None:
    if isinstance(value, nnx.Variable):
        return _variable(value)
    if isinstance(value, nnx.Pytree):
        return _module(value, ancestors=())
    if isinstance(value, nnx.State):
        return _state(value)
    if isinstance(value, _FLAT_STATE):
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


def _variable(variable: Any, *, of: Any = None) -> Branch:
    """`of` is the optimizer whose counter this is, if it is one."""
    role, trainable = _role_and_trainable(variable)

    # Raw values bypass a variable's hooks, which would otherwise be applied twice.
    def content(scope: Scope) -> object:
        raw = _private.raw_value(variable)
        if isinstance(raw, _ARRAYS):
            require_values(raw, scope)
            held = variable, raw, partial(_private.set_raw_value, variable)
            if not scope.restoring and is_left_to_optimizers(variable):
                return ParamArray(*held, scope)
            array: Any = HeldArray(*held) if of is None else CounterArray(*held, of)
        elif isinstance(raw, jax.Ref):
            array = RefArray(raw)
        else:
            return raw
        array.role, array.trainable = role, trainable
        if role == "parameter":
            array.set_trainable = lambda trains: variable.set_metadata(trainable=trains)
        return array

    def rebuild(restored: object) -> object:
        # An array has put itself in the variable by now. A plain value, such as a count, has not.
        if restored is not variable and not isinstance(restored, HeldArray | RefArray):
            _private.set_raw_value(variable, restored)
        return variable

    return describe_box(content, rebuild, role)


def _role_and_trainable(variable: Any) -> tuple[Any, bool | None]:
    kind = _private.variable_class(variable)
    if issubclass(kind, nnx.OptState):
        return "slot", None
    if (marked := variable.get_metadata().get("trainable")) is not None:
        return "parameter", bool(marked)
    if issubclass(kind, nnx.Param):
        return "parameter", True
    return "buffer", False


def _module(module: Any, ancestors: tuple[int, ...]) -> Branch:
    ancestors = (*ancestors, id(module))
    parts: dict[Any, Any] = {}

    def content(scope: Scope) -> Fields:
        data = _attributes(module)
        for name, value in data.items():
            if isinstance(value, nnx.Pytree):
                # A reference back to an enclosing module holds nothing new.
                if id(value) not in ancestors:
                    parts[name] = _module(value, ancestors)
            elif name == "step" and isinstance(module, nnx.Optimizer):
                parts[name] = _variable(value, of=module) if _is_nnx(value) else value
            elif isinstance(value, _ARRAYS):
                require_values(value, scope)
                parts[name] = _attribute_array(module, name, value)
            # With `None` as a part, a layer built without a bias would accept a saved one.
            elif value is not None and not _is_code(value):
                parts[name] = _without_code(value)
        static = _static_attributes(module, data)
        hidden = _hidden_parts(static, ancestors, _PLAIN_DEPTH)
        if isinstance(scope.saved, dict) and (lacking := hidden.keys() - scope.saved.keys()):
            names = ", ".join(sorted(lacking))
            scope.warn(f"the checkpoint lacks the attributes {names}, which keep their values")
        fields = Fields(parts | hidden)
        fields.optional = frozenset(hidden)
        is_optimizer = isinstance(module, nnx.Optimizer) and _is_from_library(module)
        fields.notes = notes_on_wrt(module) if is_optimizer else notes_on(_settings(module, static))
        fields.kind = f"{type(module).__module__}:{type(module).__qualname__}"
        return fields

    def rebuild(restored: Fields) -> object:
        for name, part in parts.items():
            if restored[name] is not part and not isinstance(part, HeldArray):
                _private.set_attribute(module, name, restored[name])
        return module

    functions = None if _is_from_library(module) else partial(_private.attributes, module)
    return Branch(content, rebuild, role="buffer", functions=functions)


def _settings(module: Any, static: dict[str, Any]) -> dict[str, object]:
    """Give the plain values that training may have changed. In flax's layers those are rates."""
    if _is_from_library(module):
        return {name: value for name, value in static.items() if type(value) is float}
    held = dict(static)
    for name, value in static.items():
        if name not in _CONFIGURATION and not (_is_from_library(value) or is_function(value)):
            held |= {f"{name}.{key}": part for key, part in attributes_of(value).items()}
    return {
        name: value
        for name, value in held.items()
        if name not in _MODES | _CONFIGURATION and value is not None and is_setting(value)
        # Paths and labels differ from job to job.
        if not isinstance(value, str) or value.isidentifier()
    }


def _static_attributes(module: Any, data: dict[Any, Any]) -> dict[str, Any]:
    """Give the attributes that are no parts. An object that can be called is among them."""
    names = {str(name) for name, value in data.items() if not _is_code(value)}
    return {
        name: value
        for name, value in _private.attributes(module).items()
        if name not in names and not _private.is_nnx_bookkeeping(name)
    }


def _hidden_parts(
    attributes: dict[str, Any], ancestors: tuple[int, ...], depth: int, holder: object = None
) -> dict[str, object]:
    """Find the state that NNX does not see: generators, and what plain objects hold.

    All of it is filled in place. An array needs its `holder`, which is a plain object.
    """
    found: dict[str, object] = {}
    for name, value in attributes.items():
        if id(value) in ancestors or is_function(value) or isinstance(value, ModuleType):
            continue
        if isinstance(value, nnx.Pytree):
            found[name] = _module(value, ancestors)
        elif isinstance(value, nnx.Variable) or is_generator(value):
            found[name] = value
        elif isinstance(value, jax.Array) and name in getattr(holder, "__dict__", ()):
            found[name] = _attribute_array(holder, name, value)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.dtype.kind in "biufc":
                found[name] = value
        elif depth and not _is_from_library(value):
            inside = (*ancestors, id(value))
            if parts := _hidden_parts(attributes_of(value), inside, depth - 1, value):
                found[name] = _filled_in_place(parts)
    return found


def _filled_in_place(parts: dict[str, object]) -> Branch:
    fields = Fields(parts)
    fields.optional = frozenset(parts)
    return Branch(lambda scope: fields, lambda restored: None)


def _is_from_library(value: object) -> bool:
    library = type(value).__module__.partition(".")[0]
    return library in ("flax", "jax", "jaxlib", "optax", "builtins", "numpy", "logging")


def _attribute_array(module: Any, name: object, value: Any) -> HeldArray:
    """Describe an array that a module holds with no variable around it."""
    array = HeldArray(module, value, partial(_private.set_attribute, module, name))
    array.storage = id(module), name
    return array


def _attributes(module: Any) -> dict[Any, Any]:
    """Give the attributes that NNX counts as data, and not as static."""
    if _private.is_tree_node(type(module)):
        found, _ = flatten(module)
    else:
        attributes = _private.attributes(module)
        found = {k: v for k, v in attributes.items() if any(map(nnx.is_data, _leaves(v)))}
    return {name: value for name, value in found.items() if not _private.is_nnx_bookkeeping(name)}


def _leaves(tree: object) -> list[Any]:
    """Give a pytree's leaves, counting each variable and each module as one."""
    return list(jax.tree.leaves(tree, _is_nnx))


def _is_nnx(value: object) -> bool:
    return isinstance(value, (nnx.Variable, nnx.Pytree))


def _is_code(value: object) -> bool:
    return callable(value) and not _is_nnx(value) and not _private.is_tree_node(type(value))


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
