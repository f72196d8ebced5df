"""Gives a `Source` its shapes, by NumPy's rules, and so makes a view of it."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from relume._data.boxes import Shape
from relume._data.errors import ContractError
from relume._formats.reshaping.source import Source
from relume._formats.reshaping.strided import Axes, Strided
from relume._formats.reshaping.views import Joined, Transposed, View


class _MisfitError(Exception):
    """A step does not fit the shapes of its inputs."""


def resolve(source: Source, view_at: Callable[[str], View]) -> View:
    """Raise `ContractError` for the first step that does not fit."""
    operation, argument = source._operation, source._argument
    if operation == "leaf":
        return view_at(argument)
    inputs = [resolve(part, view_at) for part in source._inputs]
    try:
        if operation in ("stack", "concatenate"):
            return _join(source, inputs)
        steps = {"transpose": _transpose, "reshape": _reshape, "index": _index}
        return steps[operation](inputs[0], argument)
    except _MisfitError as misfit:
        raise ContractError(
            f"{source!r} does not fit the checkpoint: {misfit}; correct the Source"
        ) from None


def _axis(axis: int, count: int, shape: Shape) -> int:
    if not -count <= axis < count:
        raise _MisfitError(f"the axis {axis} is out of range for the shape {shape}")
    return axis % count


def _transpose(view: View, axes: Any) -> View:
    count = len(view.shape)
    if axes is None:
        return Transposed(view, range(count)[::-1])
    order = [_axis(axis, count, view.shape) for axis in axes]
    if sorted(order) != [*range(count)]:
        raise _MisfitError(f"{axes} does not name each axis of the shape {view.shape} once")
    return Transposed(view, order)


def _reshape(view: View, asked: Any) -> View:
    size, known = prod(view.shape), prod(n for n in asked if n != -1)
    shape = asked
    if asked.count(-1) == 1 and known > 0:
        shape = tuple(size // known if n == -1 else n for n in asked)
    if prod(shape) != size or any(n < 0 for n in shape):
        raise _MisfitError(f"the shape {view.shape} cannot become {asked}")
    pairs = _pair_axes(view.shape, shape) if size else [(view.shape, shape)]
    return Strided(view, [Axes(old, 0, new, _strides(new)) for old, new in pairs])


def _pair_axes(old: Shape, new: Shape) -> list[tuple[Shape, Shape]]:
    """Cut two shapes of one size into the shortest stretches that have the same size."""
    pairs = []
    while old or new:
        i = j = 1
        while prod(old[:i]) != prod(new[:j]):
            if prod(old[:i]) < prod(new[:j]):
                i += 1
            else:
                j += 1
        pairs.append((old[:i], new[:j]))
        old, new = old[i:], new[j:]
    return pairs


def _strides(shape: Shape) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _index(view: View, key: Any) -> View:
    items: list[Any] = list(key) if ... in key else [*key, ...]
    spare = len(view.shape) - sum(item is not None and item is not ... for item in items)
    if spare < 0:
        raise _MisfitError(f"there are too many indices for the shape {view.shape}")
    at = items.index(...)
    items[at : at + 1] = [slice(None)] * spare
    groups, sizes = [], iter(view.shape)
    for item in items:
        if item is None:
            groups.append(Axes((), 0, (1,), (1,)))
            continue
        size = next(sizes)
        if isinstance(item, slice):
            taken = range(size)[item]
            step = taken.step if len(taken) > 1 else 1
            groups.append(Axes((size,), taken.start, (len(taken),), (step,)))
        elif -size <= item < size:
            groups.append(Axes((size,), item % size, (), ()))
        else:
            raise _MisfitError(f"the index {item} is out of range for the shape {view.shape}")
    return Strided(view, groups)


def _join(source: Source, views: Sequence[View]) -> View:
    first, is_stack = views[0].shape, source._operation == "stack"
    axis = _axis(source._argument, len(first) + 1 if is_stack else len(first), first)

    def shared(shape: Shape) -> tuple[int, Shape]:
        return len(shape), shape if is_stack else shape[:axis] + shape[axis + 1 :]

    for part, view in zip(source._inputs, views, strict=True):
        if shared(view.shape) != shared(first):
            raise _MisfitError(f"{part!r} has the shape {view.shape}, and the first has {first}")
    if is_stack:
        views = [_index(view, (*[slice(None)] * axis, None)) for view in views]
    return Joined(views, axis)
