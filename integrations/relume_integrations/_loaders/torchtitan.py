"""torchtitan's model wrapper and its container of optimizers, as items of a state.

Its schedulers and its loaders need only the general rules.
"""

from typing import Any

import torch

from relume import ContractError, Leaf, UnsupportedError
from relume.plugin import Branch, Fields, Scope, Stage, describe
from relume_integrations._loaders.as_torch import describe_as_torch


def describe_container(value: Any) -> Branch | None:
    # These classes have moved among torchtitan's modules.
    bases = [base for base in type(value).__mro__ if base.__module__.startswith("torchtitan.")]
    names = {base.__name__ for base in bases}
    if "ModelWrapper" in names:
        return _describe_parts(value)
    if "OptimizersContainer" in names:
        return _describe_optimizers(value)
    return None


def _describe_parts(wrapper: Any) -> Branch:
    """Describe the stages of a pipeline as one model, with the names of the whole."""
    parts: list[Any] = [describe(module) for module in wrapper.model]

    def content(scope: Scope) -> Fields:
        whole = Fields()
        for part in parts:
            fields = part.content(scope)
            whole.update(fields)
            whole.optional |= fields.optional
            whole.notes = whole.notes or fields.notes
        return whole

    def rebuild(restored: Fields) -> object:
        for part in parts:
            part.rebuild(restored)
        return wrapper

    def confirm() -> None:
        for part in parts:
            part.confirm()

    return Branch(content, rebuild, confirm=confirm)


def _describe_optimizers(container: Any) -> Branch:
    """Describe a container as any other, unless torchtitan's own flat dict was saved."""

    def content(scope: Scope) -> object:
        saved = scope.saved if isinstance(scope.saved, dict) else {}
        if not any(str(key).startswith("param_groups.") for key in saved):
            return describe_as_torch(container)
        _check_names(container, saved)
        places = _places(container, saved)
        return Branch(lambda _: places, container.load_state_dict, Stage.OPTIMIZER, replaced=True)

    return Branch(content, lambda restored: container, Stage.OPTIMIZER)


def _parameters(container: Any) -> dict[str, torch.Tensor]:
    groups = [group for optimizer in container.optimizers for group in optimizer.param_groups]
    if not all("param_names" in group for group in groups):
        raise UnsupportedError(
            "this version of torchtitan does not name the parameters of its optimizers, so its "
            "DCP folder cannot be taken over; use torchtitan 0.3 or later"
        )
    pairs = (zip(group["param_names"], group["params"], strict=True) for group in groups)
    return {name: parameter for pair in pairs for name, parameter in pair}


def _check_names(container: Any, saved: dict[str, Any]) -> None:
    """torchtitan's own load would leave a parameter that it does not find with zeros."""
    slots = [key.removeprefix("state.") for key in saved if key.startswith("state.")]
    owners = {slot.rpartition(".")[0] for slot in slots}
    if missing := sorted(_parameters(container).keys() - owners):
        raise ContractError(f"it has no state for {missing[:5]}; train the same parameters")


def _places(container: Any, saved: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Shard each slot as its parameter is. The container's `state_dict` would take a step."""
    parameters, places = _parameters(container), {}
    for key, leaf in saved.items():
        parameter = parameters.get(key.removeprefix("state.").rpartition(".")[0])
        if parameter is not None and isinstance(leaf, Leaf) and leaf.shape == parameter.shape:
            dtype = getattr(torch, leaf.dtype.name, None)
            places[key] = torch.empty_like(parameter, dtype=dtype)
    return places
