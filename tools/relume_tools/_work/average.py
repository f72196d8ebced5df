"""The mean of several steps' weights, computed a part at a time as it is written."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from threading import Semaphore
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume import ContractError, ExistsError, Leaf, NotFoundError
from relume.plugin import Box, Keys, Location, cast
from relume_tools._state.arrays import (
    ELEMENTS_AT_ONCE,
    Computed,
    fingerprint,
    is_floating,
    is_inexact,
    read,
    widened,
)
from relume_tools._state.counterparts import Counterparts
from relume_tools._state.files import keep_apart
from relume_tools._state.folders import formats
from relume_tools._state.items import (
    encoded_leaves,
    holds_weights,
    is_metric_state,
    without_training,
)
from relume_tools._state.names import label, segments
from relume_tools._state.prefixes import only
from relume_tools._state.runs import Step, current, history_of
from relume_tools._state.sizes import storage_of
from relume_tools._state.trees import DROP, rewrite, values_of_all_ranks
from relume_tools._state.wording import array_type, listed, plural

Versions = dict[int, Leaf]
"""One leaf in each step, by the step's number."""

_CHOOSE_OTHERS = "choose other steps with --steps, or a part with --only"
_turns = Semaphore(2)
"""A writer asks for parts from many threads, and each takes several times its size to compute."""


@dataclass
class Average:
    """A tree whose leaves compute the mean, and what to tell the user of it."""

    tree: Any = None
    left_out: list[str] = field(default_factory=list)
    """The items that are training state."""
    averaged: list[str] = field(default_factory=list)
    from_newest: list[str] = field(default_factory=list)
    """The arrays that have no mean, such as integers."""
    omitted: list[str] = field(default_factory=list)


def choose_steps(run: str, *, last: int | None, numbers: list[int] | None) -> list[Step]:
    history = history_of(run)
    steps = current(history)
    held = listed([str(step.step) for step in steps]) or "none"
    if numbers is not None:
        if lacking := sorted(set(numbers) - {step.step for step in steps}):
            statuses = {step.step: step.status for step in history}
            status = statuses.get(lacking[0], "not there")
            raise NotFoundError(f"step {lacking[0]} of {run} is {status}; its steps are {held}")
        return [step for step in steps if step.step in numbers]
    if last is None or last > len(steps):
        raise NotFoundError(
            f"--last asks for {last} steps, and {run} has {len(steps)} ({held}); ask for fewer"
        )
    return steps[-last:]


def keep_out_of_run(destination: str, run: str, format: str | None) -> None:
    """Refuse an output that would change a step, or that a job would resume as one."""
    for step in history_of(run):
        keep_apart(destination, step.path)
    output = Location(destination)
    # A run takes over the numbered checkpoints of other tools' managers, whatever their prefix.
    is_taken_over = any(spec.step_of for spec in formats().values() if spec.name == format)
    prefix = ".*" if is_taken_over else "((step|checkpoint)[-_])?"
    if re.fullmatch(rf"{prefix}\d+", output.name):
        try:
            keep_apart(destination, run)
        except ExistsError:
            raise ExistsError(
                f"{destination} would pass for a step of {run}; choose another path for the output"
            ) from None


def average(trees: Mapping[int, Any], *, dtype: Any, prefixes: list[str] | None) -> Average:
    """Give the newest tree without its training state, and with each weight's mean in its place."""
    newest = max(trees)
    result = Average()
    is_weight, encoded = holds_weights(trees[newest]), encoded_leaves(trees[newest])
    tree, result.left_out = _weights(trees[newest], prefixes)
    held = {step: _arrays(_weights(one, prefixes)[0]) for step, one in sorted(trees.items())}
    found = {step: Counterparts(leaves) for step, leaves in held.items()}
    _require_same_weights(held, found)

    def combine(keys: Keys, leaf: Any) -> Any:
        if not isinstance(leaf, Leaf):
            return leaf
        versions = {step: own for step, index in found.items() if (own := index.of(leaf))}
        if any(version.omitted for version in versions.values()):
            _require_unchanged(versions, "is omitted from a step, which has no values to average")
            (result.omitted if leaf.omitted else result.from_newest).append(leaf.name)
            return leaf
        is_quantised = leaf in encoded or _holds_codes(leaf)
        if is_quantised:
            _require_unchanged(versions, "belongs to a quantised weight, whose parts have no mean")
        if is_quantised or not is_inexact(leaf.dtype) or not is_weight(keys, leaf):
            result.from_newest.append(leaf.name)
            return leaf
        result.averaged.append(leaf.name)
        return _mean_leaf(leaf, versions, dtype if is_floating(leaf.dtype) else None)

    result.tree = rewrite(tree, combine)
    if not result.averaged:
        raise NotFoundError(f"step {newest} holds no floating-point weights to average")
    return result


def _weights(tree: Any, prefixes: list[str] | None) -> tuple[Any, list[str]]:
    """Give a tree without its training state, at the same paths, and the items that went."""
    gone = without_training(tree)[1]
    starts = {segments(keys) for keys in gone}

    def keep(keys: Keys, value: Any) -> Any:
        path = segments(keys)
        is_training = any(path[:depth] in starts for depth in range(1, len(path) + 1))
        is_slot = isinstance(value, Leaf) and value.role in ("slot", "gradient")
        return DROP if is_training or is_slot or is_metric_state(keys) else value

    weights = rewrite(only(tree, prefixes) if prefixes else tree, keep)
    return weights, [label(keys) for keys in gone]


def _arrays(tree: Any) -> list[Leaf]:
    return [value for value in values_of_all_ranks(tree) if isinstance(value, Leaf)]


def _require_same_weights(held: dict[int, list[Leaf]], found: dict[int, Counterparts]) -> None:
    newest = max(held)
    pairs = [(newest, step) for step in held] + [(step, newest) for step in held]
    for step, other in pairs:
        for leaf in held[step]:
            if not is_inexact(leaf.dtype):
                continue
            match = found[other].of(leaf)
            if match is None or match.shape != leaf.shape or not is_inexact(match.dtype):
                raise ContractError(
                    f"{leaf.path} is {array_type(leaf)} in step {step} and "
                    f"{array_type(match) if match else 'missing'} in step {other}, so they are "
                    f"not one model; {_CHOOSE_OTHERS}"
                )


def _holds_codes(leaf: Leaf) -> bool:
    """Tell integer weights from counters and masks. Their scales must not be averaged alone."""
    is_matrix_of_bytes = len(leaf.shape) > 1 and leaf.dtype.itemsize == 1 and leaf.dtype != bool
    return not is_inexact(leaf.dtype) and (leaf.role == "parameter" or is_matrix_of_bytes)


def _require_unchanged(versions: Versions, reason: str) -> None:
    if len({(leaf.shape, fingerprint(leaf)) for leaf in versions.values()}) > 1:
        path = versions[max(versions)].path
        among = plural(len(versions), "step")
        raise ContractError(f"{path} differs among the {among}, and {reason}; {_CHOOSE_OTHERS}")


def _mean_leaf(leaf: Leaf, versions: Versions, dtype: Any) -> Leaf:
    dtype = leaf.dtype if dtype is None else dtype
    array = Computed(leaf, dtype, partial(_compute, versions, dtype))
    # Two leaves stay tied if they were in every step.
    array.storage = tuple(map(storage_of, versions.values()))
    return replace(leaf, dtype=dtype, array=array)


def _compute(versions: Versions, dtype: np.dtype[Any], box: Box) -> NDArray[Any]:
    values = np.empty(box.shape, dtype)
    path = versions[max(versions)].path
    for part in box.split(ELEMENTS_AT_ONCE):
        with _turns:
            values[part.slices(box)] = cast(_mean(versions, part), dtype, path).reshape(part.shape)
    return values


def _mean(versions: Versions, box: Box) -> NDArray[Any]:
    first, *others = versions.values()
    start = widened(read(first, box))
    total, is_constant = start.copy(), np.ones(start.shape, bool)
    with np.errstate(all="ignore"):
        for leaf in others:
            values = widened(read(leaf, box))
            is_constant &= (values == start) | (np.isnan(values) & np.isnan(start))
            total += values
            del values  # Or it would outlive the reading of the next.
        total /= len(versions)
    # Only in a buffer may a NaN that every step has stand for "not yet set".
    if first.role != "buffer":
        is_constant &= ~np.isnan(start)
    if not (np.isfinite(total) | is_constant).all():
        raise _not_finite(versions, box, ~is_constant)
    # What never changed, such as a frozen weight or a mask of -inf, keeps its very bits.
    np.copyto(total, start, where=is_constant)
    return total


def _not_finite(versions: Versions, box: Box, where: NDArray[np.bool_]) -> ContractError:
    for step, leaf in versions.items():
        values = widened(read(leaf, box))[where]
        if not np.isfinite(values).all():
            return ContractError(
                f"{leaf.path} holds {'a NaN' if np.isnan(values).any() else 'an infinity'} in "
                f"step {step}; choose other steps with --steps, or rewind the run first "
                "(`relume stats` shows how far)"
            )
    return ContractError(f"the sum of {leaf.path} over the steps does not fit float64")
