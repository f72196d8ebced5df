"""Finds an optimizer's parameters among the variables of the state, and gives each its ID."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from relume import ContractError
from relume.plugin import Keys, Scope, nest, spell
from relume_tf import _private
from relume_tf._framework.variables import VariableArray


class ParameterFinder:
    """The variables of one state, as one optimizer sees them. It changes none of them.

    `saved` has a key for each parameter's saved ID. A tied variable has several IDs, and these
    are preferred.
    """

    def __init__(self, scope: Scope, saved: Mapping[Keys, object]) -> None:
        self._scope, self._saved_ids = scope, list(saved)
        self._among = nest(saved)

    def of_built(self, optimizer: Any) -> dict[Keys, VariableArray]:
        """Give the variables on which an optimizer is built, in its own order."""
        known = {_private.key_of(optimizer, array.value): array for array in self._arrays}
        positions = _private.positions(optimizer) or {}
        if outside := [position for key, position in positions.items() if key not in known]:
            raise ContractError(
                f"{len(outside)} of its variables, such as "
                f"{_private.name_at(optimizer, outside[0])}, belong to no model in the state; "
                "add the model that holds them"
            )
        return {self._id_of(known[key]): known[key] for key in positions}

    def as_saved(self, *, whole_model: bool) -> dict[Keys, VariableArray]:
        """Give the variables on which to build an optimizer that is not built yet."""
        known = {self._id_of(array): array for array in self._candidates}
        model = next((known[keys].model for keys in self._saved_ids if keys in known), None)
        if whole_model and model is not None:
            return self.of_model(model)
        if missing := [keys for keys in self._saved_ids if keys not in known]:
            raise ContractError(
                f"{len(missing)} of its saved parameters, such as {spell(missing[0])}, are in no "
                "model of the target; add the model, and if that is a Build make this one too"
            )
        return {keys: known[keys] for keys in self._saved_ids}

    def of_model(self, model: Any) -> dict[Keys, VariableArray]:
        """Give the variables that a model will train."""
        # Keras pairs slots with `trainable_variables` by position, so that order is binding.
        by_variable = {id(array.value): array for array in self._candidates}
        arrays = [by_variable[id(variable)] for variable in model.trainable_variables]
        held = [by_variable.get(id(variable)) for variable in model.variables]
        will_train = [array for array in held if array and array.trainable]
        # These differ where `check_trainable="saved"` is about to freeze or unfreeze some.
        if set(map(id, will_train)) != set(map(id, arrays)):
            arrays = will_train
        return {self._id_of(array): array for array in arrays}

    def models(self) -> list[Any]:
        """Give the outermost Keras layers that have something to train."""
        held = [array for array in self._candidates if array.trainable and array.model is not None]
        return [*{id(array.model): array.model for array in held}.values()]

    @cached_property
    def _candidates(self) -> list[VariableArray]:
        return [array for array in self._arrays if array.role != "buffer"]

    @cached_property
    def _arrays(self) -> list[VariableArray]:
        return [array for array in self._scope.arrays() if isinstance(array, VariableArray)]

    def _id_of(self, array: VariableArray) -> Keys:
        keys = self._scope.id_of(array.value, among=self._among)
        assert keys is not None
        return keys
