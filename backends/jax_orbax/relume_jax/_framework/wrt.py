"""An `nnx.Optimizer`'s `wrt` says which `Param`s train, in a save that holds the optimizer too."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from flax import nnx

from relume.plugin import Keys, Scope
from relume_jax import _private
from relume_jax._framework.arrays import HeldArray

_Assign = Callable[[Any], object]
_Params = Mapping[Keys, Any]


def is_left_to_optimizers(variable: Any) -> bool:
    is_param = issubclass(_private.variable_class(variable), nnx.Param)
    return is_param and variable.get_metadata().get("trainable") is None


class CounterArray(HeldArray):
    """An optimizer's `step`, by which the optimizer is found among the arrays of a state."""

    def __init__(self, holder: object, array: Any, assign: _Assign, optimizer: Any) -> None:
        super().__init__(holder, array, assign)
        self.optimizer = optimizer


class ParamArray(HeldArray):
    """A `Param` in a save. It is judged when first asked, as its optimizer may come after it."""

    role = "parameter"

    def __init__(self, holder: object, array: Any, assign: _Assign, scope: Scope) -> None:
        super().__init__(holder, array, assign)
        self._scope: Scope | None = scope
        self._trains = True

    @property
    def trainable(self) -> bool:  # type: ignore[override]
        if self._scope is not None:
            self._judge(self._scope)
        return self._trains

    def _judge(self, scope: Scope) -> None:
        """Judge every `Param` at once. The scope's arrays have each under its first name alone."""
        arrays = scope.arrays()
        first = next((array for array in arrays if array.value is self.value), None)
        if first is not self:
            self._settle(trains=first is None or bool(first.trainable))
            return
        params = [array for array in arrays if isinstance(array, ParamArray)]
        optimizers = [array.optimizer for array in arrays if isinstance(array, CounterArray)]
        by_id = {scope.id_of(array.value) or (): array.value for array in params}
        frozen = {id(by_id[keys]) for keys in _frozen(by_id, optimizers)}
        for array in params:
            array._settle(trains=id(array.value) not in frozen)

    def _settle(self, *, trains: bool) -> None:
        self._scope, self._trains = None, trains
        if not trains:
            self.notes = {**(self.notes or {}), "frozen_by": "wrt"}


def _frozen(params: _Params, optimizers: list[Any]) -> set[Keys]:
    """Give the parameters that no optimizer takes, of the models that one of them trains."""
    covered: set[Keys] = set()
    taken: set[Keys] = set()
    for optimizer in optimizers:
        for model, selected in _models_of(optimizer, params):
            covered.update(keys for keys in params if keys[: len(model)] == model)
            taken.update(model + path for path in selected)
    return covered - taken


def _models_of(optimizer: Any, params: _Params) -> Iterator[tuple[Keys, set[Keys]]]:
    """Give each place where the optimizer's model may be, and the paths that it takes there.

    An optimizer does not hold its model. Its slots have the paths of what it trains, and one with
    no slots may train any item of the state.
    """
    takes, slots = nnx.filterlib.to_predicate(optimizer.wrt), _slot_paths(optimizer)
    if slots:
        path = max(slots, key=len)
        places = {keys[: -len(path)] for keys in params if keys[-len(path) :] == path}
    else:
        places = {keys[:1] for keys in params if len(keys) > 1}
    for place in places:
        inside = {
            keys[len(place) :]: x for keys, x in params.items() if keys[: len(place)] == place
        }
        selected = {path for path, variable in inside.items() if takes(path, variable)}
        if selected and (not slots or slots & inside.keys() <= selected):
            yield place, selected


def _slot_paths(optimizer: Any) -> set[Keys]:
    states = jax.tree.leaves(optimizer.opt_state, lambda part: isinstance(part, nnx.State))
    return {
        tuple(path)
        for state in states
        if isinstance(state, nnx.State)
        for path, _ in nnx.to_flat_state(state)
    }


def notes_on_wrt(optimizer: Any) -> dict[str, Any] | None:
    """Let a restore say that `wrt` has changed, which an optimizer with no slots would not show."""
    text = repr(optimizer.wrt)
    if " at 0x" in text:
        return None
    # A class may move between releases.
    return {"settings": {"wrt": re.sub(r"<class '(?:[^']*\.)?(\w+)'>", r"\1", text)}}
