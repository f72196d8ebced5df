"""Checkpointing that looks after a long job."""

from __future__ import annotations

import inspect
import logging
import operator
import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, Self, SupportsFloat, SupportsIndex

import msgspec

from relume import _api as relume
from relume._run.background import Pending
from relume._run.folder import FORMAT, NOTES_KEY, Folder, Notes, Step
from relume._run.omitted import Parts, parts_of, refuse_changes
from relume._run.resume import newest_sound, require_items
from relume._run.retention import Mode, Pruner, Retention, best_first
from relume._run.signals import Listener
from relume._save.stage import Staging
from relume.plugin import Group, Snapshot, Team, build_fresh, capture

_log = logging.getLogger("relume")


class Run:
    """A folder of numbered checkpoints. Making one changes nothing, on disk or in the process.

    Every rank makes the same calls to `resume`, `save` and `stop_requested`, in the same order.

    Args:
        path: A local path or an fsspec URL. One job at a time may save into it.
        keep_last: Keep so many of the newest checkpoints. With no `keep_` option, nothing is
            deleted. With any, the newest is always kept.
        keep_best: Also keep the best, as `(metric, "min" or "max", how many)`.
        keep_every: Also keep each step that is a multiple of this.
        background: Have `save` return once it owns a host copy of the state.
        group: None for the job's own processes, False to act alone, or a process group.
        timeout: Seconds to wait for the other ranks at each step.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        keep_last: int | None = None,
        keep_best: tuple[str, Mode, int] | None = None,
        keep_every: int | None = None,
        background: bool = True,
        group: object = None,
        timeout: float = 600,
    ) -> None:
        self._folder = Folder(path)
        self._pruner = Pruner(self._folder, Retention(keep_last, keep_best, keep_every))
        self._best_by = (keep_best[0], keep_best[1]) if keep_best else None
        self._background, self._group, self._timeout = background, group, timeout
        self._stop_group = group
        self._staging, self._listener = Staging(), Listener()
        self._pending: Pending | None = None
        self._metric_checked = False
        self._channel = secrets.token_hex(6)

    def __repr__(self) -> str:
        return f"Run({str(self._folder)!r})"

    def __enter__(self) -> Self:
        self._listener.start()
        return self

    def __exit__(self, kind: object, raised: BaseException | None, trace: object) -> None:
        try:
            self.close()
        except Exception as error:
            if not isinstance(raised, Exception | KeyboardInterrupt):
                raise
            # What ended the job comes first, and it carries this failure with it.
            raised.add_note(f"The last save to {self._folder} failed as well: {error!r}")

    def close(self) -> None:
        """Wait for the save in flight, free the host copy and put the signal handlers back."""
        try:
            self.wait()
        finally:
            self._staging.release()
            self._listener.stop()

    def wait(self) -> None:
        """Wait for the save in flight and the pruning after it, and raise its failure."""
        if self._pending:
            error, self._pending = self._pending.claim(), None
            if error:
                raise error

    def path(self, step: SupportsIndex) -> str:
        """Give the path of a step's checkpoint, whether or not there is one."""
        return self._folder.path(_number(step))

    def steps(self) -> list[int]:
        """Give the steps that are committed by now, in order. It verifies and waits for nothing."""
        return [step for step in self._folder.numbers() if self._folder.is_committed(step)]

    def history(self) -> list[Step]:
        """Describe each step's folder in order, from its manifest alone.

        An entry has `step`, `path`, `nbytes`, `metrics`, `best`, `problem`, and a `status` of
        `complete`, `incomplete`, `damaged` or `unknown`.
        """
        steps = [self._folder.examine(step) for step in self._folder.numbers()]
        # A reader that was given no rule goes by the one that the writer noted last.
        rules = [self._best_by, *(step._notes.best_by for step in reversed(steps))]
        rule = next(filter(None, rules), None)
        sound = [step for step in steps if step.step not in self._pruner.skipped]
        best = best_first(sound, *rule)[:1] if rule else []
        return [replace(step, best=step.step in best) for step in steps]

    def stop_requested(self) -> bool:
        """Say whether any rank has had a SIGTERM or SIGUSR1. All ranks get the same answer."""
        listener = self._listener
        if not listener.has_started:
            listener.start()
        team = Team(self._stop_group, self._timeout, "run-stop")
        return any(team.exchange("stop_requested", listener.heard, bool))

    def resume(
        self, target: Any, *, group: object = None, timeout: float | None = None, **options: Any
    ) -> tuple[int, Any]:
        """Restore the newest sound checkpoint, and give its step and the state.

        It takes the options of `relume.restore`. An empty folder gives step 0, and the target
        with each `Build` called.
        """
        self.wait()
        team, timeout = self._team(group, timeout)
        options |= {"group": team.group or False, "timeout": timeout}
        with team.failing_together():
            # A mistyped option shows on the first start, and not only after the first crash.
            inspect.signature(relume.restore).bind("", target, **options)
            self._pruner.forget()
            if (found := newest_sound(self._folder, team, self._pruner.skipped)) is None:
                team.exchange("empty")
                return 0, build_fresh(target)
            step, items = found
            require_items(self._folder.at(step), items, target, team, options)
            team.exchange("chosen")
        return step, relume.restore(self._folder.at(step), target, **options)

    def save(
        self,
        step: SupportsIndex,
        state: object,
        *,
        metrics: Mapping[str, SupportsFloat | None] | None = None,
        format: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        overwrite: bool = False,
        trainable: Iterable[str] | None = None,
        omit: Iterable[str] = (),
        group: object = None,
        timeout: float | None = None,
    ) -> None:
        """Save a step, and then prune. It first waits for the save before, and raises its failure.

        `metrics` are numbers for `keep_best` and `history`, and rank 0's are kept. `overwrite`
        allows a step at or below one that exists. The other options are those of `relume.save`.
        """
        self.wait()
        team, timeout = self._team(group, timeout)
        with team.failing_together():
            step = _number(step)
            if format not in (None, FORMAT):
                raise relume.UnsupportedError(
                    f"a run can verify and prune only the default format, not {format!r}; "
                    "convert the checkpoint afterwards, or use relume.save"
                )
            metadata = self._annotate(metadata, metrics)
            snapshot = capture(state, trainable=trainable, omit=omit)
            omitted = team.exchange(f"saving step {step}", parts_of(snapshot), Parts)
            if team.rank == 0:
                self._admit(step, overwrite, omitted)
            if self._background:
                self._staging.fill(snapshot)
            terms = self._channel, overwrite or step in self._pruner.skipped
            name, overwrite = team.exchange("admitted", terms, tuple[str, bool])[0]
        channel = _Channel(team.group, name) if team.group else False
        write = partial(self._write, step, snapshot, metadata, overwrite, channel, timeout)
        if self._background:
            self._pending = Pending(write, self.path(step))
            self._pending.start()
        else:
            write()

    def _team(self, group: object, timeout: float | None) -> tuple[Team, float]:
        # Ranks that save together must stop together. One that saves alone says nothing of that.
        if self._group is None and group is not None and group is not False:
            self._stop_group = group
        timeout = self._timeout if timeout is None else timeout
        return Team(self._group if group is None else group, timeout, "run"), timeout

    def _annotate(
        self, metadata: Mapping[str, Any] | None, metrics: Mapping[str, Any] | None
    ) -> dict[str, Any]:
        numbers = {
            name: _metric(name, value)
            for name, value in (metrics or {}).items()
            if value is not None
        }
        self._check_metric(numbers)
        notes = Notes(numbers, self._best_by if numbers else None, sorted(self._pruner.skipped))
        own = {key: value for key, value in (metadata or {}).items() if key != NOTES_KEY}
        if capture(own).record.leaves:
            raise relume.UnsupportedError(
                "metadata may hold only plain values; put arrays in the state"
            )
        return deepcopy(own) | ({NOTES_KEY: msgspec.to_builtins(notes)} if notes != Notes() else {})

    def _check_metric(self, given: Mapping[str, object]) -> None:
        """A mistyped name would let the best checkpoint go. Not every save needs the metric."""
        if given and self._best_by and not self._metric_checked:
            self._metric_checked = True
            if (name := self._best_by[0]) not in given:
                _log.warning("keep_best goes by %r, and this save has only %s", name, [*given])

    def _admit(self, step: int, overwrite: bool, omitted: list[Parts]) -> None:
        folder = self._folder
        numbers = [number for number in folder.numbers() if number not in self._pruner.skipped]
        if not numbers:
            folder.refuse_other_uses()
        later = [number for number in reversed(numbers) if number >= step]
        if not overwrite and (newest := folder.first_committed(later)) is not None:
            raise relume.ExistsError(
                f"{folder} already holds step {newest}, so step {step} would not be its newest; "
                "call resume first, use another folder, or pass overwrite=True"
            )
        earlier = [number for number in reversed(numbers) if number <= step]
        if any(omitted) and (previous := folder.first_committed(earlier)) is not None:
            refuse_changes(omitted, folder.at(previous))

    def _write(
        self,
        step: int,
        snapshot: Snapshot,
        metadata: dict[str, Any],
        overwrite: bool,
        group: object,
        timeout: float,
    ) -> None:
        relume.save(
            self._folder.at(step),
            snapshot,
            format=FORMAT,
            metadata=metadata,
            overwrite=overwrite,
            group=group,
            timeout=timeout,
        )
        team = Team(group, timeout, "prune")
        self._pruner.skipped.discard(step)
        with team.failing_together():
            if team.rank == 0:
                self._pruner.after_commit(step)
            team.exchange("pruned")


class _Channel:
    """A group with tags of its own, so that a save in flight meets no other call on it."""

    def __init__(self, group: Group, name: str) -> None:
        self._group, self._name = group, name
        self.rank, self.size = group.rank, group.size

    def all_gather(self, tag: str, data: bytes) -> Sequence[bytes]:
        return self._group.all_gather(f"run-{self._name}-{tag}", data)


def _number(step: SupportsIndex) -> int:
    if (number := operator.index(step)) < 0:
        raise ValueError(f"a step is 0 or more, not {number}")
    return number


def _metric(name: object, value: Any) -> int | float:
    try:
        if not isinstance(name, str) or isinstance(value, str | bytes):
            raise TypeError
        number = value.item() if hasattr(value, "item") else value
        return int(number) if isinstance(number, int) else float(number)
    except (TypeError, ValueError, RuntimeError) as error:
        raise relume.UnsupportedError(
            f"a metric is one number with a name, and {name!r} is a {type(value).__name__}; "
            "put anything else in metadata= or in the state"
        ) from error
