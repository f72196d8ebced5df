"""Decides which live parameters the slots in another tool's file belong to."""

from typing import Any

from relume import ContractError
from relume.plugin import Keys, Scope, spell
from relume_tf import _private
from relume_tf._framework.kinds import Kind
from relume_tf._framework.parameters import ParameterFinder
from relume_tf._framework.structure import parts_of
from relume_tf._framework.variables import VariableArray

Parameters = dict[Keys, VariableArray]
"""By ID, in the order in which the optimizer is built or is to be built."""

BUILD_IT = "call optimizer.build on the variables that it had, in the same order"


def recorded_ids(recorded: dict[str, Any]) -> list[Keys]:
    return [tuple(keys) for keys in recorded.get("parameters", ())]


def parameters_of(optimizer: Any, recorded: dict[str, Any], scope: Scope) -> Parameters:
    """Find them by the paths that the file records, or else take them as the target has them."""
    if not any(isinstance(array, VariableArray) for array in scope.arrays()):
        raise ContractError(
            "the file lists its slots by position, and only the model says whose they are; add "
            "the model to the target, and if that is a Build make this one too"
        )
    ids = recorded_ids(recorded)
    finder = ParameterFinder(scope, dict.fromkeys(ids))
    if _private.positions(optimizer) is not None:
        parameters = finder.of_built(optimizer)
    elif ids:
        parameters = _to_build_on(optimizer, finder.as_saved(whole_model=False), finder)
    else:
        parameters = finder.of_model(_model_of(optimizer, finder.models()))
    if ids and (differing := [*(set(ids) - parameters.keys()), *(parameters.keys() - set(ids))]):
        example = min(differing, key=spell)
        raise ContractError(
            f"it was saved {'with' if example in ids else 'without'} {spell(example)}, unlike now; "
            f"freeze the same layers as before, or {BUILD_IT}"
        )
    _check_frozen(parameters, recorded.get("frozen", ()))
    return parameters


def _to_build_on(optimizer: Any, as_saved: Parameters, finder: ParameterFinder) -> Parameters:
    """`fit` pairs slots with `trainable_variables` by position, so that order is binding."""
    model = next(iter(as_saved.values())).model
    of_model = {} if model is None else finder.of_model(model)
    if of_model.keys() == as_saved.keys() or getattr(model, "optimizer", None) is optimizer:
        return of_model
    return {keys: array for keys, array in as_saved.items() if array.trainable}


def _model_of(optimizer: Any, models: list[Any]) -> Any:
    compiled = [model for model in models if getattr(model, "optimizer", None) is optimizer]
    if len(candidates := compiled or models) != 1:
        raise ContractError(f"the file does not say which variables it trained; {BUILD_IT}")
    return candidates[0]


def _check_frozen(parameters: Parameters, frozen: list[list[Any]]) -> None:
    """Refuse a model in which a layer that did not train has taken the place of one that did."""
    model = next((array.model for array in parameters.values()), None)
    if model is None or not frozen:
        return
    layers = {part.keys: part.value for part in parts_of(model) if part.kind is Kind.LAYER}
    paths = layers.keys() & set(map(tuple, frozen))
    were_frozen = {id(weight) for keys in paths for weight in layers[keys].weights}
    made_to_train = (_private.own_variables(layer)[0] for layer in layers.values())
    trained = {id(weight) for weights in made_to_train for weight in weights} - were_frozen
    thawed = [keys for keys, array in parameters.items() if id(array.value) in were_frozen]
    # An optimizer that was built before a layer was frozen has slots for all.
    if thawed and trained - {id(array.value) for array in parameters.values()}:
        raise ContractError(
            f"{spell(thawed[0])} was frozen when the file was saved, so the slots belong to other "
            "weights; freeze the same layers as before"
        )
