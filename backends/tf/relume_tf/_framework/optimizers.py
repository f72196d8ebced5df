"""Keras optimizers, whose slots are stored under the IDs of their parameters."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from relume import ContractError, UnsupportedError
from relume.plugin import Branch, Fields, Keys, Leaf, Scope, Stage, dig, nest, spell
from relume_tf import _private
from relume_tf._framework.kinds import is_a, is_from
from relume_tf._framework.options import (
    options_of,
    schedule_for,
    schedule_of,
    set_options,
    unused_twin,
)
from relume_tf._framework.slots import ACCUMULATORS, Members, Unmade, start_over
from relume_tf._framework.variables import REPLICAS, VariableArray, replicas_of, variable_content


def describe_optimizer(optimizer: Any) -> Branch:
    if is_from(optimizer, "tf_keras") and not is_a(optimizer, "_BaseOptimizer"):
        raise UnsupportedError(
            f"tf_keras's legacy and loss-scaling optimizers, such as this "
            f"{type(optimizer).__name__}, cannot be captured; use one from tf_keras.optimizers"
        )
    opened: list[_Optimizer] = []

    def content(scope: Scope) -> Fields:
        opened[:] = [_Optimizer(optimizer, scope, scope.saved, None)]
        return opened[0].content()

    return Branch(content, lambda restored: opened[0].rebuild(restored), Stage.OPTIMIZER)


class _Optimizer:
    """One save or restore of an optimizer. Nothing changes before `_prepare`."""

    def __init__(self, optimizer: Any, scope: Scope, saved: Any, outer: _Optimizer | None) -> None:
        self._optimizer, self._scope, self._saved = optimizer, scope, saved
        self._outermost: _Optimizer = outer._outermost if outer else self
        self._members = Members(optimizer)
        self._was_built = _private.positions(optimizer) is not None
        self._prepared = False
        self._schedule: Any = None
        self._unused: Any = None
        if scope.restoring:
            self._check_class()
        self._recorded = {entry[0]: entry[1:] for entry in (saved or {}).get("parameters") or ()}
        """The saved shape of each parameter by ID, and whether it decayed."""
        self._among = nest(self._recorded)
        self._parameters = self._own_parameters() if self._was_built else self._saved_parameters()
        if scope.restoring:
            self._check_fit()
            self._schedule = schedule_for(optimizer, saved["schedule"])
        self._inner = [
            _Optimizer(inner, scope, saved and saved["inner"][index], self)
            for index, inner in enumerate(self._members.inner)
        ]

    def content(self) -> Fields:
        optimizer = self._optimizer
        content = Fields({"class": type(optimizer).__name__}, options=options_of(optimizer))
        content |= {"schedule": schedule_of(optimizer), **self._layout()}
        content |= {"variables": self._variables(), "slots": self._slots()}
        if self._inner:
            content["inner"] = [inner.content() for inner in self._inner]
        return content

    def rebuild(self, restored: Any) -> object:
        self._outermost._prepare()
        set_options(self._optimizer, restored["options"])
        if self._schedule is not None and restored["schedule"] == self._saved["schedule"]:
            self._optimizer.learning_rate = self._schedule
        if self._unused is not None:
            parameters = [array.value for array in self._parameters.values()]
            start_over(self._optimizer, self._unused, parameters, spare=self._saved["variables"])
        for inner, content in zip(self._inner, restored.get("inner", ()), strict=True):
            inner.rebuild(content)
        return self._optimizer

    def _layout(self) -> dict[str, object]:
        """Say what the optimizer was built on, which lets a restore build another the same way."""
        if self._scope.restoring:
            return dict.fromkeys(("parameters", "whole_model", "pending_replicas"))
        optimizer, arrays = self._optimizer, [*self._parameters.values()]
        parameters = [
            (keys, array.shape, _private.is_decayed(optimizer, array.value))
            for keys, array in self._parameters.items()
        ]
        model = arrays[0].model if arrays else None
        variables = [] if model is None else model.trainable_variables
        window = getattr(optimizer, "gradient_accumulation_steps", None) or 1
        pending = _private.steps_taken(optimizer) % window
        return {
            "parameters": parameters if self._was_built else None,
            "whole_model": model is not None
            and [id(array.value) for array in arrays] == [*map(id, variables)],
            "pending_replicas": _private.replica_count(optimizer) if pending else None,
        }

    def _variables(self) -> Fields:
        variables = Fields()
        for name, variable in self._members.variables.items():
            if not (name == "learning_rate" and self._schedule) and self._is_wanted(name):
                variables[name] = variable_content(variable, "slot", None)
        if self._builds:
            for name, leaf in self._saved["variables"].items():
                if name not in variables and isinstance(leaf, Leaf):
                    find = partial(self._made_variable, name)
                    variables[name] = Unmade(leaf.shape, leaf.dtype, self._storage(name), find)
        return variables

    def _is_wanted(self, name: str) -> bool:
        """An optimizer that was saved unbuilt had not yet made all its variables."""
        saved = self._saved
        return not saved or saved["parameters"] is not None or name in saved["variables"]

    def _slots(self) -> Fields:
        if self._builds:
            return Fields({name: self._unmade_slot(name) for name in self._saved["slots"]})
        if self._saved and self._saved["parameters"] is None:
            return Fields()
        positions = _private.positions(self._optimizer) or {}
        slots = Fields()
        for name, variables in self._members.slots.items():
            # Each replica accumulates the gradients of its own batches.
            role: Any = "value" if name == ACCUMULATORS else "slot"
            values = {}
            for keys, array in self._parameters.items():
                variable = variables[positions[_private.key_of(self._optimizer, array.value)]]
                if variable is not None:
                    saved = dig(self._saved, ("slots", name, *keys))
                    values[keys] = variable_content(variable, role, None, self._scope, saved)
            slots[name] = nest(values)
        return slots

    def _unmade_slot(self, name: str) -> Fields:
        values: dict[Keys, object] = {}
        for keys, array in self._parameters.items():
            saved = dig(self._saved["slots"][name], keys)
            find = partial(self._made_slot, name, array.value)
            storage = self._storage(name, keys)
            if keys not in self._recorded:
                values[keys] = Unmade(array.shape, array.dtype, storage, find)
            elif isinstance(saved, Leaf):
                shape = array.shape if saved.shape == self._recorded[keys][0] else saved.shape
                values[keys] = Unmade(shape, saved.dtype, storage, find)
            elif saved is not None:
                if len(saved[REPLICAS]) != len(replicas_of(array.value)):
                    raise ContractError("it was saved with another number of devices on a worker")
                apart = [
                    Unmade(leaf.shape, leaf.dtype, (storage, index), partial(_replica, find, index))
                    for index, leaf in enumerate(saved[REPLICAS])
                ]
                values[keys] = Fields({REPLICAS: apart})
        return nest(values)

    def _storage(self, *keys: object) -> tuple[object, ...]:
        return (id(self._optimizer), *keys)

    @property
    def _builds(self) -> bool:
        return not self._was_built and bool(self._recorded)

    @cached_property
    def _arrays(self) -> list[VariableArray]:
        return [array for array in self._scope.arrays() if isinstance(array, VariableArray)]

    def _id_of(self, array: VariableArray) -> Keys:
        keys = self._scope.id_of(array.value, among=self._among)
        assert keys is not None
        return keys

    def _own_parameters(self) -> dict[Keys, VariableArray]:
        optimizer = self._optimizer
        known = {_private.key_of(optimizer, array.value): array for array in self._arrays}
        positions = _private.positions(optimizer) or {}
        if outside := [position for key, position in positions.items() if key not in known]:
            raise ContractError(
                f"{len(outside)} of its variables, such as "
                f"{_private.name_at(optimizer, outside[0])}, belong to no model in the state; "
                "add the model that holds them"
            )
        return {self._id_of(known[key]): known[key] for key in positions}

    def _saved_parameters(self) -> dict[Keys, VariableArray]:
        """Find the variables on which to build an optimizer that is not built yet."""
        if not self._recorded:
            return {}
        candidates = [array for array in self._arrays if array.role != "buffer"]
        known = {self._id_of(array): array for array in candidates}
        models = [known[keys].model for keys in self._recorded if keys in known]
        if self._saved["whole_model"] and models and models[0] is not None:
            # Keras pairs slots with `trainable_variables` by position, so that order is binding.
            by_variable = {id(array.value): array for array in candidates}
            arrays = [by_variable[id(variable)] for variable in models[0].trainable_variables]
            return {self._id_of(array): array for array in arrays}
        if missing := [keys for keys in self._recorded if keys not in known]:
            raise ContractError(
                f"{len(missing)} of its saved parameters, such as {spell(missing[0])}, are in no "
                "model of the target; add the model, and if that is a Build make this one too"
            )
        return {keys: known[keys] for keys in self._recorded}

    def _check_class(self) -> None:
        saved, own = self._saved, type(self._optimizer).__name__
        if not isinstance(saved, dict) or not saved.keys() >= {"class", "parameters", "slots"}:
            raise ContractError(
                "what is saved there is not a Keras optimizer as relume stores one. Other tools "
                "store slots by position, which cannot be checked; leave it out of the target"
            )
        if saved["class"] != own:
            raise ContractError(f"it was saved from a {saved['class']!a}, and is now a {own!r}")
        if len(saved.get("inner", ())) != len(self._members.inner):
            raise ContractError(
                f"it wrapped {len(saved.get('inner', ()))} optimizers when saved, and now wraps "
                f"{len(self._members.inner)}; make it as it was saved, and build it"
            )

    def _check_fit(self) -> None:
        optimizer, saved = self._optimizer, self._saved
        replicas = _private.replica_count(optimizer)
        if saved["pending_replicas"] not in (None, replicas):
            raise ContractError(
                f"it holds the unreduced gradients of {saved['pending_replicas']} replicas, and "
                f"there are now {replicas}; restore on as many, or from the end of a window"
            )
        if not self._was_built:
            return
        stepped = _private.has_stepped(optimizer)
        if saved["parameters"] is None:
            self._unused = unused_twin(optimizer, saved["options"])
        for keys, array in self._parameters.items():
            decays = _private.is_decayed(optimizer, array.value)
            if keys in self._recorded and self._recorded[keys][1] != decays:
                raise ContractError(
                    f"{spell(keys)} is {'no longer' if decays else 'now'} excluded from weight "
                    "decay; call exclude_from_weight_decay as before"
                )
        if stepped and (options_of(optimizer), schedule_of(optimizer)) != (
            saved["options"],
            saved["schedule"],
        ):
            self._scope.warn(
                "its options change, but a step that is already traced keeps the old ones; trace "
                "it again, for fit with model.make_train_function(force=True)"
            )

    def _prepare(self) -> None:
        """Set the saved options, which decide what slots there are, and then build."""
        if not self._prepared:
            self._prepared = True
            self._configure()
            if self._builds and _private.positions(self._optimizer) is None:
                with _private.building_scope(self._optimizer):
                    self._optimizer.build([array.value for array in self._parameters.values()])

    def _configure(self) -> None:
        optimizer = self._optimizer
        if self._builds and _private.positions(optimizer) is None:
            set_options(optimizer, self._saved["options"])
            known = [keys for keys in self._parameters if keys in self._recorded]
            if len(known) == len(self._parameters):
                undecayed = [self._parameters[k].value for k in known if not self._recorded[k][1]]
                optimizer.exclude_from_weight_decay(var_list=undecayed)
        for inner in self._inner:
            inner._configure()

    @cached_property
    def _made(self) -> Members:
        self._outermost._prepare()
        return Members(self._optimizer)

    def _made_variable(self, name: str) -> Any:
        return self._made.variables.get(name)

    def _made_slot(self, name: str, parameter: Any) -> Any:
        slot, positions = self._made.slots.get(name), _private.positions(self._optimizer) or {}
        position = positions.get(_private.key_of(self._optimizer, parameter))
        return None if slot is None or position is None else slot[position]


def _replica(find: Callable[[], Any], index: int) -> Any:
    return replicas_of(find())[index]
