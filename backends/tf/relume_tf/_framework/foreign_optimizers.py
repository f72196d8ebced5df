"""Restores an optimizer from a `tf.train` checkpoint, or from one of Keras's own files.

Keras's files have only `vars/7`, which is the eighth of `optimizer.variables`. `tf.train` has that
list too, as `_variables/7`, but names what it can by its attribute, as `momentums/3`.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np

from relume import ContractError
from relume.plugin import Branch, Fields, Keys, Leaf, Scope, dig, nest, spell
from relume_tf import _private
from relume_tf._errors import listing
from relume_tf._framework.binding import BUILD_IT, Parameters, parameters_of, recorded_ids
from relume_tf._framework.foreign_options import changes_for, check_name
from relume_tf._framework.kinds import is_a
from relume_tf._framework.options import set_options, twin_of, warn_if_traced
from relume_tf._framework.places import Form, Place, forms_of, in_order, variables_by_place
from relume_tf._framework.slots import ACCUMULATORS, Members, UnbuiltVariable
from relume_tf._framework.unread import unread
from relume_tf._framework.variables import variable_content
from relume_tf._notes import FOREIGN_OPTIMIZER, OWN_VARIABLES, PARAMETERS, note_of

RESTORED = "restored"
"""The note that a saved optimizer gets, for the rest of one restore, once it has been taken."""

_LIST = "vars"


def is_foreign(saved: object) -> bool:
    is_list = isinstance(dig(saved, (_LIST, 0)), Leaf)
    return is_list or note_of(saved, FOREIGN_OPTIMIZER) is not None


class ForeignTransfer:
    """One restore of an optimizer from another tool's file.

    Making one checks that the file fits, and changes nothing. The optimizer first changes in
    `_prepare`: when its counter or a variable that it has yet to make is filled.
    """

    def __init__(self, optimizer: Any, scope: Scope) -> None:
        self._optimizer, self._scope, self._saved = optimizer, scope, scope.saved
        self._recorded = note_of(scope.saved, FOREIGN_OPTIMIZER) or {}
        if is_a(optimizer, "MultiOptimizer") and _LIST not in self._saved:
            raise ContractError(
                "tf.train does not save the optimizers in a MultiOptimizer; leave it out of the "
                "target"
            )
        self._changes = []
        if "serialized" in self._recorded:
            self._changes = [*changes_for(optimizer, self._recorded["serialized"])]
        else:
            check_name(optimizer, self._recorded.get("name", ""))
        if any(change.options or change.schedule is not None for change in self._changes):
            warn_if_traced(optimizer, scope)
        self._present = variables_by_place(optimizer)
        self._is_built = _private.positions(optimizer) is not None
        self._prepared: dict[Place, Any] | None = None
        self._parameters: Parameters = {}
        if self._is_built or self._was_saved_built():
            self._parameters = parameters_of(optimizer, self._recorded, scope)

    def content(self) -> Fields:
        forms = self._forms()
        paths = self._paths_in_list(forms) if _LIST in self._saved else self._paths_by_name(forms)
        if not self._recorded.get("parameters") and any(p.parameter is not None for p in paths):
            self._scope.warn("the file names no parameters, so its state is bound by position")
        if _private.replica_count(self._optimizer) > 1 and ACCUMULATORS in {p.name for p in paths}:
            self._scope.warn(
                "the file has one replica's accumulated gradients, and each now gets those; that "
                "is exact only at the end of a window"
            )
        content = {keys: self._variable(place, forms[place], keys) for place, keys in paths.items()}
        # A list repeats what is in the wrapped optimizers, and `tf.train` may keep weights here.
        copies = self._saved.keys() - {_LIST} if _LIST in self._saved else {PARAMETERS}
        content |= {(key,): unread(self._saved[key]) for key in copies & self._saved.keys()}
        return nest(content)

    def rebuild(self, restored: object) -> object:
        self._prepare()
        if note_of(self._saved, FOREIGN_OPTIMIZER) is not None:
            self._saved.notes[RESTORED] = True
        return self._optimizer

    def _was_saved_built(self) -> bool:
        if _LIST in self._saved:
            counter = self._saved[_LIST][0]
            has_more = len(self._saved[_LIST]) > len(self._optimizer.variables)
        else:
            counter = self._saved.get("iterations")
            has_more = any(type(part) is dict for part in self._saved.values())
        has_stepped = isinstance(counter, Leaf) and not counter.shape and counter.read() > 0
        return bool(has_more or has_stepped or self._recorded.get("parameters"))

    def _forms(self) -> dict[Place, Form]:
        """Say which variables the optimizer will have, once it has its options and is built."""
        forms = forms_of(self._optimizer)
        if self._parameters and not self._is_built_as_saved():
            to_be = self._forms_of_twin()
            if self._is_built and to_be.keys() - forms.keys():
                raise ContractError(
                    "its saved options call for other slots than it is built with; pass a new one"
                )
            forms |= to_be
        scheduled = {change.holder for change in self._changes if change.schedule is not None}
        return {
            place: form
            for place, form in forms.items()
            if not (place.name == "learning_rate" and place.holder in scheduled)
        }

    def _is_built_as_saved(self) -> bool:
        is_reordered = self._saved_order(self._recorded) != [*self._parameters]
        return self._is_built and not is_reordered and not any(c.options for c in self._changes)

    def _saved_order(self, recorded: dict[str, Any]) -> list[Keys]:
        return recorded_ids(recorded) or [*self._parameters]

    def _forms_of_twin(self) -> dict[Place, Form]:
        """Only building shows what an optimizer makes, so another is built, and dropped."""
        # The optimizers that a MultiOptimizer chooses might be shared with its twin.
        twin = None if is_a(self._optimizer, "MultiOptimizer") else twin_of(self._optimizer)
        if twin is None:
            raise ContractError(
                "it is unknown which variables it will have; make it with the options that it had, "
                "and call optimizer.build before the restore"
            )
        for change in self._changes:
            set_options(change.optimizer_in(twin), change.options)
        self._build(twin, self._saved_order(self._recorded))
        # A twin's rate is always a variable.
        return {
            place: form
            for place, form in forms_of(twin).items()
            if place.name != "learning_rate" or place in self._present
        }

    def _paths_in_list(self, forms: dict[Place, Form]) -> dict[Place, Keys]:
        listed = in_order(forms)
        if len(listed) != len(self._saved[_LIST]):
            raise ContractError(
                f"the file has {len(self._saved[_LIST])} of its variables, and it needs "
                f"{len(listed)}; make it with the same options and kind of learning rate, and "
                "freeze the same layers as before"
            )
        # tf_keras works out its current rate at each step, and has a fixed one in its config.
        covered = {place.name for place in listed} | {"current_learning_rate"}
        if any(change.rate is not None for change in self._changes):
            covered.add("learning_rate")
        if lacking := sorted({place.name for place in forms} - covered):
            self._scope.warn(f"the file lacks {listing(lacking)}, which is not restored")
        return {place: (_LIST, number) for number, place in enumerate(listed)}

    def _paths_by_name(self, forms: dict[Place, Form]) -> dict[Place, Keys]:
        paths = {}
        for holder in dict.fromkeys(place.holder for place in forms):
            own = {place: form for place, form in forms.items() if place.holder == holder}
            positions = self._positions_in(holder)
            saved = dig(self._saved, holder)
            _check_rate(
                was_number="learning_rate" in saved,
                is_number=Place(holder, "learning_rate") in own,
            )
            numbers = self._numbers_of_unnamed(own, saved)
            for place in own:
                if place in numbers:
                    paths[place] = (*holder, OWN_VARIABLES, numbers[place])
                elif place.parameter is None:
                    paths[place] = (*holder, place.name)
                else:
                    paths[place] = (*holder, place.name, positions.get(place.parameter))
        return paths

    def _numbers_of_unnamed(self, forms: dict[Place, Form], saved: Any) -> dict[Place, int]:
        """Give the place in `OWN_VARIABLES` of each variable that no saved attribute leads to."""
        listed = in_order(forms) if OWN_VARIABLES in saved else []
        numbers = {place: number for number, place in enumerate(listed) if place.name not in saved}
        # The order may differ between releases. A name ends with the kind, as "kernel_momentum".
        names = dict(enumerate(note_of(saved, FOREIGN_OPTIMIZER).get("names", ())))
        kinds = {place: forms[place].name.rpartition("_")[2] for place in numbers}
        if not all(names.get(numbers[place], "").endswith(kinds[place]) for place in numbers):
            self._scope.warn("its slots have other names in the file, and are bound by position")
        return numbers

    def _positions_in(self, holder: Keys) -> dict[Hashable, int]:
        """Give each parameter's position in the saved slot lists of one optimizer."""
        recorded = note_of(dig(self._saved, holder), FOREIGN_OPTIMIZER)
        if recorded is None:
            raise ContractError(
                f"tf.train did not save its {spell(holder)}; leave it out of the target"
            )
        if holder:
            check_name(_wrapped(self._optimizer, holder), recorded.get("name", ""))
        if not self._parameters.keys() >= set(recorded_ids(recorded)):
            raise ContractError(f"its {spell(holder)} has other parameters; {BUILD_IT}")
        return {
            _private.key_of(self._optimizer, self._parameters[keys].value): position
            for position, keys in enumerate(self._saved_order(recorded))
        }

    def _variable(self, place: Place, form: Form, keys: Keys) -> object:
        saved = dig(self._saved, keys)
        is_counter = not form.shape and form.dtype.kind == "i"
        if is_counter and isinstance(saved, Leaf) and saved.dtype.kind == "i":
            # Keras counts in 32 or 64 bits, depending on its backend.
            count = np.zeros((), saved.dtype)
            return Branch(lambda _: count, lambda _: self._prepare()[place].assign(int(count)))
        if place in self._present:
            return variable_content(self._present[place], "slot", None)
        storage = (id(self._optimizer), place)
        return UnbuiltVariable(form.shape, form.dtype, storage, lambda: self._prepare().get(place))

    def _prepare(self) -> dict[Place, Any]:
        """Set the saved options, which decide what slots there are, and build. It acts once."""
        if self._prepared is None:
            for change in self._changes:
                change.apply(self._optimizer)
            if self._parameters and not self._is_built:
                self._build(self._optimizer, [*self._parameters])
            self._prepared = variables_by_place(self._optimizer)
        return self._prepared

    def _build(self, optimizer: Any, ids: list[Keys]) -> None:
        with _private.building_scope(optimizer):
            optimizer.build([self._parameters[keys].value for keys in ids])


def _check_rate(*, was_number: bool, is_number: bool) -> None:
    if was_number != is_number:
        was, now = ("number", "schedule") if was_number else ("schedule", "number")
        raise ContractError(
            f"its learning rate was a {was} and is now a {now}; make it as it was saved"
        )


def _wrapped(optimizer: Any, holder: Keys) -> Any:
    members = Members(optimizer)
    return dict(zip(members.inner_paths, members.inner, strict=True)).get(holder, optimizer)
