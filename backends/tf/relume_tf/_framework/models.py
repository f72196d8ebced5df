"""Keras layers and models, `tf.Module`s, and whatever else holds variables in its attributes."""

from typing import Any

from relume import ContractError
from relume.plugin import Branch, Fields, Keys, Scope, dig, materialise, nest, spell
from relume_tf import _private
from relume_tf._framework.foreign import foreign_content
from relume_tf._framework.freezing import FROZEN_LAYERS, Freezer, frozen_layers
from relume_tf._framework.kinds import Kind, is_a, is_from, kind_of
from relume_tf._framework.routes import routes_of
from relume_tf._framework.settings import functions_of, settings_of
from relume_tf._framework.structure import Part, parts_of
from relume_tf._framework.variables import Role, VariableArray, variable_content
from relume_tf._notes import ROUTES


def describe_model(model: Any) -> Branch:
    parts: list[Part] = []
    _bring_up_to_date(model)

    def content(scope: Scope) -> Fields:
        nonlocal parts
        parts = parts_of(model)
        for part in parts:
            _bring_up_to_date(part.value)
        _check_built(model, parts, scope)
        values = _values(parts, scope)
        # relume saves a model as `Fields`, so a plain dict is from another tool's file.
        if type(scope.saved) is dict:
            return _mark_hidden(foreign_content(model, parts, values, scope), parts, scope)
        fields = _mark_hidden(nest(values), parts, scope)
        fields.notes = {FROZEN_LAYERS: frozen_layers(parts), "settings": settings_of(parts)}
        if not scope.restoring:
            fields.notes[ROUTES] = routes_of(parts)
        return fields

    def rebuild(_: object) -> object:
        for part in parts:
            # It computes with constants that it takes from its variables.
            if is_a(part.value, "Normalization") and part.value.built:
                part.value.finalize_state()
        return model

    return Branch(content, rebuild, functions=lambda: functions_of(parts))


def _bring_up_to_date(model: Any) -> None:
    """Put back the variables' values, which `fit` on JAX holds elsewhere between batches."""
    if is_a(model, "Model"):
        for name in ("state_sync", "jax_state_sync"):
            if sync := getattr(model, name, None):
                sync()
                return


def _mark_hidden(fields: Fields, parts: list[Part], scope: Scope) -> Fields:
    """Make optional what only plain objects hold. Older checkpoints and other tools lack it."""
    lacking = []
    for part in parts:
        if part.hidden_under and dig(fields, part.keys) is not None:
            *parent, name = part.hidden_under
            dig(fields, tuple(parent)).optional |= {name}
            if part.kind is Kind.VARIABLE and dig(scope.saved, part.keys) is None:
                lacking.append(spell(part.keys))
    if lacking and isinstance(scope.saved, dict):
        scope.warn(f"the checkpoint lacks {', '.join(lacking[:5])}, so they keep their values")
    return fields


def _values(parts: list[Part], scope: Scope) -> dict[Keys, Any]:
    """Give what there is to save or restore, by its path in the model."""
    layers = [part.value for part in parts if part.kind is Kind.LAYER]
    parameters: set[int] = set()
    for layer in layers:
        made_to_train, _ = _private.own_variables(layer)
        parameters.update(map(id, made_to_train))
    held = [part for part in parts if part.kind is Kind.VARIABLE and part.model is not None]
    models = {id(part.model): part.model for part in held}
    training = {id(v) for model in models.values() for v in model.trainable_variables}
    values: dict[Keys, Any] = {}
    freezer = Freezer(parts, scope.saved)
    for keys, value, kind, model, _ in parts:
        if kind is Kind.VARIABLE:
            trainable = bool(value.trainable) and (
                model is None or id(value) in training or _is_untracked(value, model, parameters)
            )
            role: Role = "parameter" if trainable or id(value) in parameters else "buffer"
            values[keys] = variable_content(value, role, trainable, scope, dig(scope.saved, keys))
            if isinstance(values[keys], VariableArray):
                values[keys].model = model
                if id(value) in parameters:
                    values[keys].set_trainable = freezer.setter(keys, value)
        elif kind is Kind.LAYER:
            values |= {
                (*keys, name): state for name, state in _state_outside_variables(value).items()
            }
            if not scope.restoring:
                _warn_of_unsaved_state(value, scope)
        elif kind in (Kind.OPTIMIZER, Kind.RESOURCE):
            values[keys] = value
    return values


def _is_untracked(variable: Any, model: Any, parameters: set[int]) -> bool:
    """Say whether the model has no view on a variable, as Keras 3 has none on a `tf.Variable`."""
    return id(variable) not in parameters and is_from(model, "keras") != is_from(variable, "keras")


def _state_outside_variables(layer: Any) -> dict[str, object]:
    if is_a(layer, "IndexLookup"):
        return {
            "vocabulary": Branch(lambda _: _vocabulary(layer), lambda v: _set_vocabulary(layer, v))
        }
    if is_a(layer, "Discretization") and is_from(layer, "keras"):
        bins = Branch(
            lambda _: layer.bin_boundaries and [float(edge) for edge in layer.bin_boundaries],
            lambda edges: setattr(layer, "bin_boundaries", edges),
        )
        return {"bin_boundaries": bins}
    if is_a(layer, "TorchModuleWrapper"):
        return {"buffers": Fields(layer.module.named_buffers())}
    return {}


def _vocabulary(layer: Any) -> dict[str, list[Any]]:
    tokens = layer.get_vocabulary(include_special_tokens=False)
    state = {"tokens": [token.item() if hasattr(token, "item") else token for token in tokens]}
    if layer.output_mode == "tf_idf" and tokens:
        state["idf"] = layer.idf_weights.numpy()[-len(tokens) :].tolist()
    return state


def _set_vocabulary(layer: Any, state: dict[str, list[Any]]) -> None:
    if state["tokens"] and state != _vocabulary(layer):
        layer.set_vocabulary(state["tokens"], idf_weights=state.get("idf"))


def _warn_of_unsaved_state(layer: Any, scope: Scope) -> None:
    for name in ("save_own_variables", "save_assets"):
        method = getattr(type(layer), name, None)
        if method and not method.__module__.startswith(("keras.", "tf_keras.")):
            scope.warn(
                f"{type(layer).__name__}.{name} is not called; whatever it stores beyond "
                "variables must be an item of its own"
            )
    optimizer = getattr(layer, "optimizer", None) if is_a(layer, "Model") else None
    if kind_of(optimizer) and _private.has_stepped(optimizer):
        scope.expect(
            optimizer,
            "the model's optimizer has taken steps, and is not saved with it; to resume training, "
            "add model.optimizer to the state",
        )


def _check_built(model: Any, parts: list[Part], scope: Scope) -> None:
    if kind_of(model) is not Kind.LAYER or model.built:
        return
    variables = sum(part.kind is Kind.VARIABLE for part in parts)
    # A seed generator has its one variable before the model is built.
    seed_generators = sum(is_a(part.value, "SeedGenerator") for part in parts)
    if variables != seed_generators:
        return
    saved_leaves: list[object] = []
    materialise(scope.saved, saved_leaves.append)
    if len(saved_leaves) > variables:
        raise ContractError(
            "it is not built, so it has no variables to fill; give it an Input, or call it on "
            "a batch first"
        )
