"""Keras optimizers, whose slots are stored under the IDs of their parameters."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from relume import ContractError, UnsupportedError
from relume.plugin import Branch, Fields, Keys, Leaf, Scope, Stage, dig, nest, spell
from relume_tf import _private
from relume_tf._framework.foreign_optimizers import ForeignTransfer, is_foreign
from relume_tf._framework.kinds import is_a, is_from, is_from_library
from relume_tf._framework.options import (
    options_of,
    schedule_for,
    schedule_of,
    set_options,
    unused_twin,
    warn_if_traced,
)
from relume_tf._framework.parameters import ParameterFinder
from relume_tf._framework.routes import optimizer_routes
from relume_tf._framework.settings import settings_in
from relume_tf._framework.slots import ACCUMULATORS, Members, UnbuiltVariable, start_over
from relume_tf._framework.variables import REPLICAS, replicas_of, variable_content
from relume_tf._notes import OPTIMIZER_ROUTES


def describe_optimizer(optimizer: Any) -> Branch:
    if is_from(optimizer, "tf_keras") and not is_a(optimizer, "_BaseOptimizer"):
        raise UnsupportedError(
            f"tf_keras's legacy and loss-scaling optimizers, such as this "
            f"{type(optimizer).__name__}, cannot be captured; use one from tf_keras.optimizers"
        )
    transfer: _Transfer | ForeignTransfer

    def content(scope: Scope) -> Fields:
        nonlocal transfer
        if is_foreign(scope.saved):
            transfer = ForeignTransfer(optimizer, scope)
        else:
            transfer = _Transfer(optimizer, scope, scope.saved, outer=None)
        if scope.restoring and is_from(optimizer, "tf_keras") and is_a(optimizer, "Nadam"):
            # No value is right for that number: each trace of a step has built in another.
            scope.warn(
                "tf_keras's Nadam counts in a Python number that cannot be restored, so the run "
                "drifts if its steps are eager, and may if they are traced; Keras 3's is exact"
            )
        return transfer.content()

    def rebuild(restored: Any) -> object:
        return transfer.rebuild(restored)

    def functions() -> dict[str, object]:
        return {"learning_rate": _private.learning_rate(optimizer)}

    return Branch(content, rebuild, Stage.OPTIMIZER, functions=functions)


def _beside_options(optimizer: Any) -> dict[str, str]:
    """Give what an optimizer or a schedule of the user's own holds, and `get_config` does not."""
    owners = {(): optimizer, ("learning_rate",): _private.learning_rate(optimizer)}
    return {
        spell((*place, *keys)): text
        for place, owner in owners.items()
        if not is_from_library(owner) and hasattr(owner, "__dict__")
        for options in [options_of(owner)]
        for keys, text in settings_in(owner).items()
        if keys[0] not in options
    }


class _Transfer:
    """One save or restore of an optimizer, with another for each optimizer that it wraps.

    Making one checks that the saved state fits, and changes nothing. The optimizer first changes
    in `_prepare`, which runs once: when the first `UnbuiltVariable` is filled, or in `rebuild`.
    """

    def __init__(self, optimizer: Any, scope: Scope, saved: Any, outer: _Transfer | None) -> None:
        self._optimizer, self._scope, self._saved = optimizer, scope, saved
        self._outermost: _Transfer = outer._outermost if outer else self
        self._members = Members(optimizer)
        self._was_built = _private.positions(optimizer) is not None
        self._prepared = False
        self._schedule: Any = None
        """The schedule that the restore will put in place of the optimizer's learning rate."""
        self._unused: Any = None
        """If it was saved unbuilt and is built now, a new one from which to take first values."""
        if scope.restoring:
            self._check_class()
        recorded = (saved or {}).get("parameters") or ()
        self._saved_shapes = {keys: shape for keys, shape, _ in recorded}
        """The shape of each parameter on which it was built when saved, by ID."""
        self._saved_decay = {keys: decayed for keys, _, decayed in recorded}
        finder = ParameterFinder(scope, self._saved_shapes)
        if self._was_built:
            self._parameters = finder.of_built(optimizer)
        elif self._saved_shapes:
            self._parameters = finder.as_saved(whole_model=saved["whole_model"])
        else:
            self._parameters = {}
        if scope.restoring:
            self._check_replicas()
            if self._was_built:
                if saved["parameters"] is None:
                    self._unused = unused_twin(optimizer, saved["options"])
                self._check_decay()
                self._warn_of_traced_options()
            self._schedule = schedule_for(optimizer, saved["schedule"])
        self._inner = [
            _Transfer(inner, scope, saved["inner"][index] if saved else None, outer=self)
            for index, inner in enumerate(self._members.inner)
        ]

    def content(self) -> Fields:
        optimizer = self._optimizer
        content = Fields({"class": type(optimizer).__name__}, options=options_of(optimizer))
        content |= {"schedule": schedule_of(optimizer), **self._layout()}
        content |= {"variables": self._variables(), "slots": self._slots()}
        if self._inner:
            content["inner"] = [inner.content() for inner in self._inner]
        content.notes = {OPTIMIZER_ROUTES: optimizer_routes(optimizer, self._members)}
        if settings := _beside_options(optimizer):
            content.notes["settings"] = settings
        return content

    def rebuild(self, restored: Any) -> object:
        self._outermost._prepare()
        set_options(self._optimizer, restored["options"])
        if self._schedule is not None and restored["schedule"] == self._saved["schedule"]:
            self._optimizer.learning_rate = self._schedule
        if self._unused is not None:
            parameters = [array.value for array in self._parameters.values()]
            start_over(self._optimizer, self._unused, parameters, keep=self._saved["variables"])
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
        whole_model = False
        if model is not None:
            own_ids = [id(array.value) for array in arrays]
            whole_model = own_ids == [id(variable) for variable in model.trainable_variables]
        window = getattr(optimizer, "gradient_accumulation_steps", None) or 1
        pending = _private.steps_taken(optimizer) % window
        return {
            "parameters": parameters if self._was_built else None,
            "whole_model": whole_model,
            "pending_replicas": _private.replica_count(optimizer) if pending else None,
        }

    def _variables(self) -> Fields:
        variables = Fields()
        for name, variable in self._members.variables.items():
            gives_way_to_schedule = name == "learning_rate" and self._schedule
            if not gives_way_to_schedule and self._is_wanted(name):
                variables[name] = variable_content(variable, "slot", None)
        if self._will_build:
            for name, leaf in self._saved["variables"].items():
                if name not in variables and isinstance(leaf, Leaf):
                    find = partial(self._built_variable, name)
                    variables[name] = UnbuiltVariable(
                        leaf.shape, leaf.dtype, self._storage(name), find
                    )
        return variables

    def _is_wanted(self, name: str) -> bool:
        """An optimizer that was saved unbuilt had not yet made all its variables."""
        saved = self._saved
        return not saved or saved["parameters"] is not None or name in saved["variables"]

    def _slots(self) -> Fields:
        if self._will_build:
            return Fields({name: self._unbuilt_slot(name) for name in self._saved["slots"]})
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

    def _unbuilt_slot(self, name: str) -> Fields:
        """Stand in for the variables that building will make for one slot."""
        values: dict[Keys, object] = {}
        for keys, array in self._parameters.items():
            saved = dig(self._saved["slots"][name], keys)
            find = partial(self._built_slot, name, array.value)
            storage = self._storage(name, keys)
            if keys not in self._saved_shapes:
                values[keys] = UnbuiltVariable(array.shape, array.dtype, storage, find)
            elif isinstance(saved, Leaf):
                # A slot keeps its parameter's shape, unless it had one of its own.
                shape = array.shape if saved.shape == self._saved_shapes[keys] else saved.shape
                values[keys] = UnbuiltVariable(shape, saved.dtype, storage, find)
            elif saved is not None:
                if len(saved[REPLICAS]) != len(replicas_of(array.value)):
                    raise ContractError("it was saved with another number of devices on a worker")
                apart = [
                    UnbuiltVariable(
                        leaf.shape, leaf.dtype, (storage, index), partial(_replica, find, index)
                    )
                    for index, leaf in enumerate(saved[REPLICAS])
                ]
                values[keys] = Fields({REPLICAS: apart})
        return nest(values)

    def _storage(self, *keys: object) -> tuple[object, ...]:
        return (id(self._optimizer), *keys)

    @property
    def _will_build(self) -> bool:
        """Whether the restore builds the optimizer: it was saved built, and is not built now."""
        return not self._was_built and bool(self._saved_shapes)

    def _check_class(self) -> None:
        saved, own = self._saved, type(self._optimizer).__name__
        if not isinstance(saved, dict) or not saved.keys() >= {"class", "parameters", "slots"}:
            raise ContractError(
                "what is saved there is no Keras optimizer, or is a legacy one, as before "
                "TensorFlow 2.11; leave it out of the target"
            )
        if saved["class"] != own:
            raise ContractError(f"it was saved from a {saved['class']!a}, and is now a {own!r}")
        if len(saved.get("inner", ())) != len(self._members.inner):
            raise ContractError(
                f"it wrapped {len(saved.get('inner', ()))} optimizers when saved, and now wraps "
                f"{len(self._members.inner)}; make it as it was saved, and build it"
            )

    def _check_replicas(self) -> None:
        saved, replicas = self._saved, _private.replica_count(self._optimizer)
        if saved["pending_replicas"] not in (None, replicas):
            raise ContractError(
                f"it holds the unreduced gradients of {saved['pending_replicas']} replicas, and "
                f"there are now {replicas}; restore on as many, or from the end of a window"
            )

    def _check_decay(self) -> None:
        for keys, array in self._parameters.items():
            decays = _private.is_decayed(self._optimizer, array.value)
            if keys in self._saved_shapes and self._saved_decay[keys] != decays:
                raise ContractError(
                    f"{spell(keys)} is {'no longer' if decays else 'now'} excluded from weight "
                    "decay; call exclude_from_weight_decay as before"
                )

    def _warn_of_traced_options(self) -> None:
        optimizer, saved = self._optimizer, self._saved
        if options_of(optimizer) != saved["options"] or schedule_of(optimizer) != saved["schedule"]:
            warn_if_traced(optimizer, self._scope)

    def _prepare(self) -> None:
        """Set the saved options, which decide what slots there are, and then build."""
        if self._prepared:
            return
        self._prepared = True
        self._configure()
        if self._will_build and _private.positions(self._optimizer) is None:
            with _private.building_scope(self._optimizer):
                self._optimizer.build([array.value for array in self._parameters.values()])

    def _configure(self) -> None:
        optimizer = self._optimizer
        if self._will_build and _private.positions(optimizer) is None:
            set_options(optimizer, self._saved["options"])
            known = [keys for keys in self._parameters if keys in self._saved_shapes]
            if len(known) == len(self._parameters):
                undecayed = [self._parameters[k].value for k in known if not self._saved_decay[k]]
                optimizer.exclude_from_weight_decay(var_list=undecayed)
        for inner in self._inner:
            inner._configure()

    @cached_property
    def _built_members(self) -> Members:
        self._outermost._prepare()
        return Members(self._optimizer)

    def _built_variable(self, name: str) -> Any:
        return self._built_members.variables.get(name)

    def _built_slot(self, name: str, parameter: Any) -> Any:
        slot = self._built_members.slots.get(name)
        positions = _private.positions(self._optimizer) or {}
        position = positions.get(_private.key_of(self._optimizer, parameter))
        return None if slot is None or position is None else slot[position]


def _replica(find: Callable[[], Any], index: int) -> Any:
    return replicas_of(find())[index]
