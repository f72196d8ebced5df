"""Checkpointing that looks after a long job."""

from __future__ import annotations

import inspect
import logging
import os
import secrets
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, Self, SupportsFloat, SupportsIndex

import msgspec

from relume import _api as relume
from relume._data.collector import collecting
from relume._formats.steps import NOTES_KEY, Prefix
from relume._plugins import registry
from relume._run import arguments
from relume._run.background import Pending
from relume._run.fence import Job
from relume._run.folder import FORMAT, Folder, Notes, Step
from relume._run.gate import Gate
from relume._run.history import describe_steps, live_steps
from relume._run.keeper import Keeper
from relume._run.ledger import Ledger
from relume._run.resume import choose, resume
from relume._run.retention import Mode, Retention, best_first, require_count
from relume._run.reuse import Reuse
from relume._run.rewind import rewind
from relume._run.schedule import Schedule
from relume._run.terms import settle_terms
from relume._run.turn import Turn
from relume._run.write import Write
from relume._save.files import Files, take_files
from relume._save.forecast import forecast
from relume._save.stage import Staging
from relume._save.steps import Series, StepSave, new_series
from relume._storage.retries import retrying_for
from relume.plugin import Team, capture

_log = logging.getLogger("relume")


class Run:
    """A folder of numbered checkpoints. Making one changes nothing, on disk or in the process.

    Every rank makes the same calls to `resume`, `due`, `save`, `stop_requested`, `rewind` and
    `prune`, in the same order. Calls from several threads take turns.

    Args:
        path: A local path or an fsspec URL. Of two jobs that save into it, the newer goes on.
        keep_last: Keep so many of the newest checkpoints. With no `keep_` option, nothing is
            deleted. With any, the newest is always kept.
        keep_best: Also keep the best, as `(metric, "min" or "max", how many)`.
        keep_every: Also keep each step that is a multiple of this.
        every: A step is `due` if it is a multiple of this.
        every_seconds: A step is also `due` once so long has passed since the last save or resume.
        prefix: Name the steps `step-N` or `checkpoint-N`. None is as the run has named them so far,
            or else `step-N`.
        reuse: Take the files of arrays that have not changed from an earlier step, and do not write
            them again. Each step is still whole.
        background: Have `save` return once it owns a host copy of the state.
        group: None for the job's own processes, False to act alone, or a process group.
        timeout: Seconds to wait for the other ranks at each step, and to retry a failing store.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        keep_last: int | None = None,
        keep_best: tuple[str, Mode, int] | None = None,
        keep_every: int | None = None,
        every: int | None = None,
        every_seconds: float | None = None,
        prefix: Prefix | None = None,
        reuse: bool = True,
        background: bool = True,
        group: object = None,
        timeout: float = 600,
    ) -> None:
        self._folder = Folder(path, prefix)
        self._ledger, self._job = Ledger(self._folder), Job(self._folder)
        retention = Retention(keep_last, keep_best, keep_every)
        sources = Reuse(retention, self._ledger) if reuse else None
        self._gate = Gate(self._folder, self._ledger, self._job, sources)
        self._keeper = Keeper(self._folder, retention, self._ledger, self._job)
        self._schedule = Schedule(every, every_seconds)
        self._best_by = (keep_best[0], keep_best[1]) if keep_best else None
        self._background, self._group, self._timeout = background, group, timeout
        self._stop_group = group
        self._staging = Staging()
        self._series: Series | None = None
        """Without it, each file of an earlier step is read back before it is relied on."""
        self._pending: Pending | None = None
        self._turn = Turn()
        self._accepted: list[int] = []
        """The step of each save that this run has taken on, in order."""
        self._metric_checked = False
        self._channel = secrets.token_hex(6)

    def __repr__(self) -> str:
        return f"Run({str(self._folder)!r})"

    def __enter__(self) -> Self:
        self._schedule.listener.start()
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
        """Wait for the save in flight, free the host copy and put the signal handlers back.

        Leaving a `with` block does so too.
        """
        with self._turn:
            try:
                self.wait()
            finally:
                self._staging.release()
                self._schedule.close()
                self._job.close()

    @property
    def is_scheduled(self) -> bool:
        """Whether it was given `every` or `every_seconds`, for a trainer that has a default."""
        return self._schedule.is_set

    def wait(self) -> None:
        """Wait for the save in flight and the pruning after it, and raise its failure."""
        with self._turn:
            if self._pending:
                error, self._pending = self._pending.claim(), None
                if error:
                    raise error

    def path(self, step: SupportsIndex) -> str:
        """Give the path of a step's checkpoint, whether or not there is one."""
        number = arguments.step_number(step)
        return self._folder.path(self._folder.name_of(number))

    def steps(self) -> list[int]:
        """Give the steps that are committed by now and not abandoned, in order.

        It verifies nothing, and waits for nothing.
        """
        with self._retrying():
            return live_steps(self._folder)

    def latest(self) -> int | None:
        """Give the newest undamaged step, or None. This process alone reads it all to make sure."""
        self.wait()
        with self._retrying():
            choice = choose(self._folder, Team(False, 0, "run"), skipped=self._ledger.noticed)
        if choice.damage:
            self._series = None
        return choice.entry.step if choice.entry else None

    def history(self, *, last: int | None = None) -> list[Step]:
        """Describe each step's folder in order, from its manifest alone.

        An entry has `step`, `path`, `format`, `nbytes`, `metrics`, `best`, `problem`, and a
        `status` of `complete`, `incomplete`, `abandoned`, `damaged` or `unknown`. With `last`, it
        goes back only as far as so many of `steps()`, apart from the abandoned ones.
        """
        require_count("last", last)
        with self._retrying():
            steps = describe_steps(self._folder, last)
        # A reader that was given no rule goes by the one that the writer noted last.
        rules = [self._best_by, *(step._notes.best_by for step in reversed(steps))]
        rule = next(filter(None, rules), None)
        sound = [s for s in steps if s.status == "complete" and s.step not in self._ledger.skipped]
        best = best_first(sound, *rule)[:1] if rule else []
        return [replace(step, best=step.step in best) for step in steps]

    def due(self, step: SupportsIndex) -> bool:
        """Say whether to save this step. All ranks get the same answer.

        It is due if it is a multiple of `every`, if `every_seconds` are up, or if a stop was
        requested. After a no, `stop_requested` says no until the next `due` or `save`, so a loop
        that asks both never stops with its step unsaved.
        """
        return self._schedule.due(arguments.step_number(step), self._stop_team())

    def stop_requested(self) -> bool:
        """Say whether any rank has had a SIGTERM or SIGUSR1. All ranks get the same answer."""
        return self._schedule.stop_requested(self._stop_team())

    def resume(
        self,
        target: Any,
        *,
        step: SupportsIndex | None = None,
        group: object = None,
        timeout: float | None = None,
        **options: Any,
    ) -> tuple[int, Any]:
        """Restore the newest undamaged checkpoint, or start afresh if the folder is empty.

        Nothing changes on disk, so to train on from an earlier step, `rewind` to it.

        Args:
            target: The objects to fill, as for `relume.restore`.
            step: Restore this very step, or raise an error.
            group: In place of the run's own.
            timeout: In place of the run's own.
            options: Those of `relume.restore`, such as `keep` and `sources`.

        Returns:
            `(step, state)`. An empty folder gives step 0, and the target with each `Build` called.
        """
        with self._turn, self._retrying(timeout):
            self.wait()
            team, timeout = self._team(group, timeout)
            options |= {"group": team.group or False, "timeout": timeout}
            with team.failing_together():
                # A mistyped option shows on the first start, and not only after the first crash.
                inspect.signature(relume.restore).bind("", target, **options)
                number = None if step is None else arguments.step_number(step)
            # A restore may start a loader's workers, and a loop does before its first question.
            self._schedule.listener.shield_workers()
            self._ledger.forget()
            self._series = None
            # A target with nothing in it only has the step verified.
            uses_block = self._background and not (isinstance(target, dict) and not target)
            reserve = self._staging.lend if uses_block else None
            choice, state = resume(
                self._folder, team, self._ledger.skipped, number, target, options, reserve
            )
            if uses_block:
                self._staging.make_ready(forecast(state, team.size))
            found = choice.entry.step if choice.entry else None
            if listing := choice.listing:
                notes = choice.notes or Notes()
                self._job.resume(listing, found, notes, is_named=number is not None)
                self._keeper.follow_resume(listing, found)
            self._gate.named_step = number
            self._schedule.restart_clock()
            return found or 0, state

    def rewind(self, step: SupportsIndex) -> list[int]:
        """Abandon every step after this one, atomically, and give those steps.

        They stay on disk until retention removes them, but `resume` passes over them, and saves
        may take their numbers. Step 0 need not exist. The live state is not touched.
        """
        with self._turn, self._retrying():
            self.wait()
            team = self._team(None, None)[0]
            with team.failing_together():
                number = arguments.step_number(step)
                team.exchange(f"rewinding to {number}")
                abandoned = rewind(self._folder, number) if team.rank == 0 else []
                steps: list[int] = team.exchange("rewound", abandoned, list[int])[0]
            self._job.rewound(number)
            return steps

    def prune(self, *, dry_run: bool = False) -> list[int]:
        """Remove the steps that no `keep_` option keeps, as a save does, and give them.

        With `dry_run`, nothing is removed. It is safe beside a job that is saving.
        """
        with self._turn, self._retrying():
            self.wait()
            team = self._team(None, None)[0]
            with team.failing_together():
                removed = self._keeper.prune(dry_run=dry_run) if team.rank == 0 else []
                steps: list[int] = team.exchange("pruned", removed, list[int])[0]
            return steps

    def save(
        self,
        step: SupportsIndex,
        state: object,
        *,
        metrics: Mapping[str, SupportsFloat | None] | None = None,
        format: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        files: Files | None = None,
        overwrite: bool = False,
        trainable: Iterable[str] | None = None,
        omit: Iterable[str] = (),
        group: object = None,
        timeout: float | None = None,
    ) -> None:
        """Save the state as a step, and then prune the old steps if there is a `keep_` option.

        It first waits for the save before, and raises its failure. With `background`, it returns
        once it has a copy of the state, and training may go on. The options that are not listed
        here are those of `relume.save`. Paths in `files` are read before it returns.

        Args:
            step: The number of the checkpoint, usually how many steps have been trained.
            state: What to save.
            metrics: Numbers by name, for `keep_best` and `history`. Rank 0's are kept.
            overwrite: Allow a step at or below one that exists.

        Raises:
            SystemExit: This is the second save since a signal, in a program that does not call
                `stop_requested`, or no longer does. The step is committed first.
        """
        accepted_before = len(self._accepted)
        with self._turn, self._retrying(timeout):
            self.wait()
            team, timeout = self._team(group, timeout)
            with team.failing_together(), collecting(False):
                step = arguments.step_number(step)
                arguments.require_own_format(format)
                notes, own = self._notes(metrics), arguments.plain_metadata(metadata)
                contents = take_files(files, registry.format_named(FORMAT), copy=self._background)
                snapshot = capture(state, trainable=trainable, omit=omit)
                series = self._series = self._series or new_series()
                peers = self._accepted[accepted_before:]
                terms = settle_terms(
                    team,
                    self._folder,
                    step,
                    snapshot,
                    channel=self._channel,
                    ends_program=self._schedule.count_save(),
                    admit=partial(self._gate.admit, step, notes, overwrite, peers, series),
                )
                notes = terms.admission.notes if terms.admission else notes
                if notes != Notes():
                    own[NOTES_KEY] = msgspec.to_builtins(notes)
                save = StepSave(
                    location=terms.location,
                    state=snapshot,
                    metadata=own,
                    files=contents,
                    overwrite=terms.overwrite,
                    series=series,
                    earlier=terms.earlier,
                )
                if self._background:
                    save.stage(self._staging, team)
            self._start(Write(step, save, terms, self._keeper, timeout))
            if terms.ends_program:
                self._end_program(step)

    def _start(self, write: Write) -> None:
        if self._background:
            self._pending = Pending(write, self._folder.path(write.save.location.name))
            self._pending.start()
        else:
            write()
        self._accepted.append(write.step)
        self._schedule.restart_clock()

    def _end_program(self, step: int) -> None:
        """Do what the signal would have done, now that the step is safe."""
        self.wait()
        _log.warning(
            "step %d is saved, and the program ends: it had a signal to stop, and does not call "
            "stop_requested()",
            step,
        )
        raise SystemExit(128 + self._schedule.listener.number)

    def _team(self, group: object, timeout: float | None) -> tuple[Team, float]:
        # Ranks that save together must stop together. One that saves alone says nothing of that.
        if self._group is None and group is not None and group is not False:
            self._stop_group = group
        timeout = self._timeout if timeout is None else timeout
        return Team(self._group if group is None else group, timeout, "run"), timeout

    def _retrying(self, timeout: float | None = None) -> AbstractContextManager[None]:
        return retrying_for(self._timeout if timeout is None else timeout)

    def _stop_team(self) -> Team:
        return Team(self._stop_group, self._timeout, "run-stop")

    def _notes(self, metrics: Mapping[str, Any] | None) -> Notes:
        numbers = arguments.plain_metrics(metrics)
        # A mistyped name would let the best checkpoint go. Not every save needs the metric.
        if numbers and self._best_by and not self._metric_checked:
            self._metric_checked = True
            if (name := self._best_by[0]) not in numbers:
                _log.warning("keep_best goes by %r, and this save has only %s", name, [*numbers])
        return Notes(numbers, self._best_by if numbers else None)
