"""Finds an optimizer's variables, and stands in for those that it has yet to make."""

from collections.abc import Callable, Container, Hashable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume import ContractError, UnsupportedError
from relume.plugin import Array, Box, Keys, Leaf
from relume_tf import _private
from relume_tf._framework.kinds import Kind, kind_of
from relume_tf._framework.variables import variable_content
from relume_tf._names import without_underscores

ACCUMULATORS = "accumulated_gradients"


class Members:
    """What an optimizer holds at one moment, by attribute. Building the optimizer outdates it.

    A slot is a list with one variable, or None, for each parameter. `variables` has the lone
    ones, such as `iterations`, and `inner` has the optimizers that it wraps, at `inner_paths`.
    """

    def __init__(self, optimizer: Any) -> None:
        self.variables: dict[str, Any] = {}
        self.slots: dict[str, list[Any]] = {}
        self.inner: list[Any] = []
        self.inner_paths: list[Keys] = []
        parameter_count = max((_private.positions(optimizer) or {}).values(), default=-1) + 1
        held = dict(_private.attributes(optimizer))
        for name, value in zip(without_underscores([*held]), held.values(), strict=True):
            is_list = isinstance(value, list | tuple)
            items = value if is_list else [value]
            kinds = {kind_of(item) for item in items if item is not None}
            if kinds == {Kind.OPTIMIZER}:
                for index, item in enumerate(items):
                    if not any(item is other for other in self.inner):
                        self.inner.append(item)
                        self.inner_paths.append((name, index) if is_list else (name,))
            elif kinds == {Kind.VARIABLE} and not is_list:
                self.variables[name] = value
            elif kinds == {Kind.VARIABLE} and len(items) == parameter_count:
                self.slots[name] = list(items)
        self._check_all_found(optimizer)

    def _check_all_found(self, optimizer: Any) -> None:
        found = {id(variable) for variable in self.variables.values()}
        found |= {id(variable) for slot in self.slots.values() for variable in slot}
        if lost := [v.name for v in _private.tracked_variables(optimizer) if id(v) not in found]:
            raise UnsupportedError(
                f"it is unknown which parameter its variable {lost[0]!r} belongs to; keep each "
                "kind of slot in a list with one item for each parameter, as Keras's own do"
            )


def start_over(optimizer: Any, unused: Any, parameters: list[Any], keep: Container[str]) -> None:
    """Give a built optimizer's variables the values that an unused one gets when it is built."""
    with _private.building_scope(unused):
        unused.build(parameters)
    own, initial = Members(optimizer), Members(unused)
    pairs = [(v, initial.variables[name]) for name, v in own.variables.items() if name not in keep]
    for name, variables in own.slots.items():
        pairs += zip(variables, initial.slots[name], strict=True)
    for variable, source in pairs:
        if variable is not None:
            variable.assign(source)


class UnbuiltVariable(Array):
    """A variable that exists once its optimizer is built. `find` builds that, and gives it.

    Checking a restore leaves the optimizer alone: `find` is first called when the values arrive.
    """

    framework = "keras"
    role = "slot"
    staging = "chunks"

    def __init__(
        self, shape: tuple[int, ...], dtype: Any, storage: Hashable, find: Callable[[], Any]
    ) -> None:
        super().__init__(shape, dtype)
        self.storage, self._find = storage, find

    @cached_property
    def _built(self) -> Array:
        variable = self._find()
        array = None if variable is None else variable_content(variable, "slot", None)
        if array is None or array.shape != self.shape:
            raise ContractError(
                "the optimizer, once built, lacks a variable that was saved; build it before the "
                "restore to see which"
            )
        built: Array = array
        return built

    @cached_property
    def _whole(self) -> NDArray[Any] | None:
        """Host memory for the whole variable, unless it takes the parts as they come."""
        built = self._built
        is_whole = list(built.boxes) == list(self.boxes)
        if built.staging != "whole" and is_whole and built.dtype == self.dtype:
            return None
        return np.empty(self.shape, self.dtype)

    def buffer(self, box: Box) -> NDArray[Any]:
        return self._built.buffer(box) if self._whole is None else self._whole[box.slices()]

    def put(self, box: Box, buffer: NDArray[Any]) -> None:
        if self._whole is None:
            self._built.put(box, buffer)

    def finish(self) -> object:
        built = self._built
        if self._whole is not None:
            # The dtypes differ only if the parameter itself was cast.
            for box in built.boxes:
                if not box.size:
                    continue
                buffer = built.buffer(box)
                buffer[...] = self._whole[box.slices()]
                built.put(box, buffer)
        del self._whole
        return built.finish()

    def like(self, leaf: Leaf) -> Array:
        return UnbuiltVariable(leaf.shape, leaf.dtype, self.storage, self._find)
