"""Finds an optimizer's variables, and stands in for those that it has yet to make."""

from collections.abc import Callable, Container, Hashable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume import ContractError, UnsupportedError
from relume.plugin import Array, Box, Leaf
from relume_tf import _private
from relume_tf._framework.kinds import Kind, kind_of
from relume_tf._framework.structure import tidy
from relume_tf._framework.variables import variable_content

ACCUMULATORS = "accumulated_gradients"


class Members:
    """What an optimizer holds, by attribute. A slot is a list with one item for each parameter."""

    def __init__(self, optimizer: Any) -> None:
        self.variables: dict[str, Any] = {}
        self.slots: dict[str, list[Any]] = {}
        self.inner: list[Any] = []
        count = max((_private.positions(optimizer) or {}).values(), default=-1) + 1
        held = dict(_private.attributes(optimizer))
        for name, value in zip(tidy([*held]), held.values(), strict=True):
            items = value if isinstance(value, list | tuple) else [value]
            kinds = {kind_of(item) for item in items if item is not None}
            if kinds == {Kind.OPTIMIZER}:
                self.inner += [item for item in items if not any(item is o for o in self.inner)]
            elif kinds == {Kind.VARIABLE} and items is not value:
                self.variables[name] = value
            elif kinds == {Kind.VARIABLE} and len(items) == count:
                self.slots[name] = list(items)
        found = {id(v) for items in (self.variables.values(), *self.slots.values()) for v in items}
        if lost := [v.name for v in _private.tracked_variables(optimizer) if id(v) not in found]:
            raise UnsupportedError(
                f"it is unknown which parameter its variable {lost[0]!r} belongs to; keep each "
                "kind of slot in a list with one item for each parameter, as Keras's own do"
            )


def start_over(optimizer: Any, unused: Any, parameters: list[Any], spare: Container[str]) -> None:
    """Give a built optimizer's variables the values that an unused one gets when it is built."""
    with _private.building_scope(unused):
        unused.build(parameters)
    own, initial = Members(optimizer), Members(unused)
    pairs = [(v, initial.variables[name]) for name, v in own.variables.items() if name not in spare]
    for name, variables in own.slots.items():
        pairs += zip(variables, initial.slots[name], strict=True)
    for variable, source in pairs:
        if variable is not None:
            variable.assign(source)


class Unmade(Array):
    """A variable that exists once its optimizer is built. `find` builds that, and gives it."""

    framework = "keras"
    role = "slot"
    staging = "chunks"

    def __init__(
        self, shape: tuple[int, ...], dtype: Any, storage: Hashable, find: Callable[[], Any]
    ) -> None:
        super().__init__(shape, dtype)
        self.storage, self._find = storage, find

    @cached_property
    def _made(self) -> Array:
        variable = self._find()
        array = None if variable is None else variable_content(variable, "slot", None)
        if array is None or array.shape != self.shape:
            raise ContractError(
                "the optimizer, once built, lacks a variable that was saved; build it before the "
                "restore to see which"
            )
        made: Array = array
        return made

    @cached_property
    def _whole(self) -> NDArray[Any] | None:
        """Host memory for the whole variable, unless it takes the parts as they come."""
        made = self._made
        is_whole = list(made.boxes) == list(self.boxes)
        if made.staging != "whole" and is_whole and made.dtype == self.dtype:
            return None
        return np.empty(self.shape, self.dtype)

    def buffer(self, box: Box) -> NDArray[Any]:
        return self._made.buffer(box) if self._whole is None else self._whole[box.slices()]

    def put(self, box: Box, buffer: NDArray[Any]) -> None:
        if self._whole is None:
            self._made.put(box, buffer)

    def finish(self) -> object:
        made = self._made
        if self._whole is not None:
            # The dtypes differ only if the parameter itself was cast.
            for box in filter(lambda box: box.size, made.boxes):
                buffer = made.buffer(box)
                buffer[...] = self._whole[box.slices()]
                made.put(box, buffer)
        del self._whole
        return made.finish()

    def like(self, leaf: Leaf) -> Array:
        return Unmade(leaf.shape, leaf.dtype, self.storage, self._find)
