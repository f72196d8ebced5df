"""Tells a run from a single checkpoint, and lists its steps."""

import os
import warnings
from collections.abc import Sequence
from typing import Protocol

import relume
from relume.plugin import Location
from relume_tools._state.folders import formats, is_named_as_state
from relume_tools._state.wording import listed


class Step(Protocol):
    """What the commands use of an entry of `Run.history()`."""

    @property
    def step(self) -> int: ...
    @property
    def path(self) -> str: ...
    @property
    def format(self) -> str: ...
    @property
    def status(self) -> str: ...
    @property
    def problem(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def best(self) -> bool: ...
    @property
    def metrics(self) -> dict[str, int | float]: ...


def steps_in(path: str, last: int | None = None) -> Sequence[Step]:
    """Give the steps of a run as `Run.history` does, and none for anything else."""
    history = relume.Run(path).history(last=last)
    # The `files=` of one checkpoint may be in folders that are named as steps are.
    return [] if history and formats()["relume"].recognise(Location(path)) else history


def history_of(folder: str, last: int | None = None) -> Sequence[Step]:
    """Give a run's steps. They are none only for an empty folder; any other place is refused."""
    if history := steps_in(folder, last):
        return history
    location = Location(folder)
    if location.names:
        raise relume.NotFoundError(
            f"{folder} holds no numbered checkpoints; for a single one, use `relume inspect`"
        )
    if location.fs or not os.path.isdir(location.path):
        raise relume.NotFoundError(f"there is no run folder at {folder}")
    return []


def warn_of_loose_files(run: str) -> None:
    """A command that goes through the steps does not read a `model.safetensors` beside them."""
    if loose := [name for name in Location(run).names if is_named_as_state(name)]:
        text = f"{run} is a run, so its steps are read, and not what lies beside them"
        warnings.warn(f"{text}: {listed(loose)}", stacklevel=2)


def current(history: Sequence[Step]) -> list[Step]:
    """Keep the steps that are committed, and that no rewind has abandoned."""
    return [step for step in history if step.status not in ("incomplete", "abandoned")]


def with_status(history: Sequence[Step], status: str) -> list[int]:
    return [step.step for step in history if step.status == status]


def was_pruned(step: Step, error: Exception) -> bool:
    """Say whether a step has gone since it was listed, as it may while a job is training."""
    is_absent = isinstance(error, relume.NotFoundError | FileNotFoundError)
    return is_absent and not step.problem
