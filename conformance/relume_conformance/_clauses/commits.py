"""Clauses on saves that meet another checkpoint, fail or are killed."""

import os
import random
import resource
import signal
import sys
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import relume
from relume_conformance._clauses.storage import (
    duplicate,
    files,
    holds,
    needs_write,
    save,
    saved,
)
from relume_conformance._harness.compare import refused, require
from relume_conformance._harness.disk import before_each_change
from relume_conformance._harness.errors import Failure
from relume_conformance._harness.processes import Died, elsewhere
from relume_conformance._harness.subject import Subject
from relume_conformance._harness.trial import Trial
from relume_conformance._inputs.samples import noise, small_state
from relume_conformance._inputs.sharded import fail_at, watched

OLD, NEW = small_state(1), small_state(2)
_LIMITS = (64, 6000, 16000)
"""File sizes at which a write stops: in a header, and early and late in the largest array."""
_LOCK_SECONDS = 10
"""How long a save stands still for a rival, which may be waiting for that save's lock."""


@needs_write
def spares_existing(trial: Trial) -> None:
    def saving_twice() -> None:
        path = saved(trial, OLD)
        before = files(path)
        with refused(relume.ExistsError, "a second save without overwrite"):
            save(trial.subject, path, NEW)
        require(files(path.parent) == before, "a refused save changed the files")

    def losing_a_race() -> None:
        def rival_finishes_at_first_read() -> None:
            if next(reads) == 0:
                duplicate(rival, path)

        rival, path, reads = saved(trial, OLD), trial.path(), count()
        with refused(relume.ExistsError, "a save that another finishes before"):
            save(trial.subject, path, watched(NEW, rival_finishes_at_first_read))
        holds(path, OLD, "the checkpoint that won a race")

    trial.once(saving_twice)
    trial.once(losing_a_race)


@needs_write
def loses_any_race(trial: Trial) -> None:
    def check() -> None:
        races = elsewhere(_race_at_each_step, trial.subject, saved(trial, OLD), trial.examples)
        trial.note = f"{races} races"

    def meets_a_real_save(overwrite: bool) -> None:
        """The rival has temporary files too, which may have the same names."""

        def attempt(state: dict[str, Any]) -> bool:
            with suppress(relume.Error, OSError):
                save(subject, path, state, overwrite=overwrite)
                return True
            return False

        def rival_runs_at_last_read() -> None:
            if next(reads) == total.call_count - 1:
                rivals.append(pool.submit(attempt, OLD))
                wait(rivals, _LOCK_SECONDS)

        path, reads, total = trial.path(), count(), mock.Mock()
        rivals: list[Future[bool]] = []
        saved(trial, watched(NEW, total))
        with ThreadPoolExecutor(1) as pool:
            has_won = attempt(watched(NEW, rival_runs_at_last_read))
        has_rival_won = any(rival.result() for rival in rivals)
        require(has_won or has_rival_won, "of two saves to one path at once, both fail")
        if has_won and has_rival_won:
            require(overwrite, "of two saves to one path at once, both succeed")
            has_won = _is_new(path)
        holds(path, NEW if has_won else OLD, "what two saves to one path at once leave")

    subject = trial.subject
    trial.once(check)
    trial.each(modes(subject), meets_a_real_save)


def _is_new(path: Path) -> bool:
    with relume.open(path) as checkpoint:
        return "layer_2/kernel" in checkpoint.leaves


def _race_at_each_step(subject: Subject, rival: Path, most: int) -> int:
    """Have a rival finish before each of the last steps at which the path is still free."""
    steps: list[str] = []
    path, due = rival.with_name("unopposed"), sys.maxsize

    def step(event: str, names: list[str]) -> None:
        # The rival's own steps do not count.
        if len(steps) <= due and not os.path.lexists(path):
            steps.append(event)
            if len(steps) == due + 1:
                duplicate(rival, path)

    before_each_change(step)
    save(subject, path, watched(NEW, lambda: step("a read", [])))
    chosen = range(len(steps))[-most:]
    for due in chosen:
        path = rival.with_name(f"race {due}")
        steps.clear()
        try:
            save(subject, path, watched(NEW, lambda: step("a read", [])))
        except relume.ExistsError:
            pass
        else:
            # Threads may take fewer steps in one save than in another.
            require(len(steps) <= due, f"it replaced a rival that came just before {steps[-1]}")
            continue
        holds(path, OLD, f"the checkpoint of a rival that finished before {steps[-1]}")
    return len(chosen)


@needs_write
def overwrites(trial: Trial) -> None:
    def refusing() -> None:
        path = saved(trial, OLD)
        before = files(path)
        with refused(relume.UnsupportedError, "overwriting"):
            save(trial.subject, path, NEW, overwrite=True)
        require(files(path.parent) == before, "a refused save changed the files")
        holds(saved(trial, NEW, overwrite=True), NEW, "a save with nothing to overwrite")

    def replacing() -> None:
        larger = OLD | {"more": noise(0, (1 << 16,))}
        path = saved(trial, larger, overwrite=True)
        holds(path, larger, "the first checkpoint")
        save(trial.subject, path, NEW, overwrite=True)
        holds(path, NEW, "the overwritten checkpoint")
        size = sum(map(len, files(path.parent).values()))
        require(size < larger["more"].nbytes, "the old data is still on the disk")

    if not trial.subject.declares("overwrite"):
        trial.undeclared = "overwrite"
        trial.once(refusing)
    else:
        trial.once(replacing)


class Fault(NamedTuple):
    """What goes wrong in one save."""

    overwrite: bool
    """Whether the save replaces a checkpoint."""
    kind: str
    at: int
    """The number of a read or of a step, or a file size, as `kind` says."""


def modes(subject: Subject) -> list[bool]:
    return [False, True] if subject.declares("overwrite") else [False]


def prepare(subject: Subject, path: Path, overwrite: bool) -> Path:
    if overwrite:
        save(subject, path, OLD)
    return path


def nothing_is_lost(subject: Subject, path: Path, overwrite: bool, *, may_be_new: bool) -> None:
    """Require that a broken save left a whole checkpoint or none, and that the next one works."""
    try:
        is_new = _is_new(path)
    except relume.NotFoundError as error:
        require(not overwrite, f"the old checkpoint is gone: {error}")
    else:
        require(may_be_new or (overwrite and not is_new), "the failed save left a checkpoint")
        holds(path, NEW if is_new else OLD, "the checkpoint that is left")
        if not subject.declares("overwrite"):
            return
        overwrite = True
    save(subject, path, small_state(3), overwrite=overwrite)
    holds(path, small_state(3), "the next save")


@needs_write
def failed_save(trial: Trial) -> None:
    def unreadable(fault: Fault) -> None:
        path = prepare(subject, trial.path(), fault.overwrite)
        with refused(OSError, "a save whose array cannot be read"):
            save(subject, path, watched(NEW, fail_at(fault.at)), overwrite=fault.overwrite)
        nothing_is_lost(subject, path, fault.overwrite, may_be_new=False)

    def out_of_memory(fault: Fault) -> None:
        path = prepare(subject, trial.path(), fault.overwrite)
        state = watched(NEW, fail_at(fault.at, MemoryError))
        with refused(Exception, "a save that runs out of memory"):
            save(subject, path, state, overwrite=fault.overwrite)
        nothing_is_lost(subject, path, fault.overwrite, may_be_new=False)

    def disk_full(fault: Fault) -> None:
        path = prepare(subject, trial.path(), fault.overwrite)
        failed = elsewhere(_save_within, subject, path, fault)
        require(failed or fault.at > _LIMITS[0], "the save raised nothing, and could write nothing")
        if failed:
            nothing_is_lost(subject, path, fault.overwrite, may_be_new=False)
        else:
            holds(path, NEW, "a save that raised nothing on a full disk")

    subject, kinds = trial.subject, modes(trial.subject)
    reads = mock.Mock()
    saved(trial, watched(NEW, reads))
    first_and_last = sorted({0, reads.call_count - 1})
    trial.each(
        [Fault(mode, "read number", at) for mode in kinds for at in first_and_last], unreadable
    )
    trial.each([Fault(kinds[-1], "no memory at read", first_and_last[-1])], out_of_memory)
    trial.each([Fault(mode, "size limit", at) for mode in kinds for at in _LIMITS], disk_full)


def _save_within(subject: Subject, path: Path, fault: Fault) -> bool:
    """Save with a limit on the size of files, and say whether that failed."""
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_FSIZE, (fault.at, fault.at))
    try:
        save(subject, path, NEW, overwrite=fault.overwrite)
    except OSError:
        return True
    except Exception as error:
        raise Failure(f"a full disk must raise OSError, and raised {error!r}") from error
    return False


@needs_write
def killed_save(trial: Trial) -> None:
    def check(fault: Fault) -> None:
        path = prepare(subject, trial.path(), fault.overwrite)
        try:
            elsewhere(_save_until, subject, path, fault)
        except Died as death:
            if death.status not in (-signal.SIGKILL, -signal.SIGXFSZ):
                raise
            kills.append(fault)
        nothing_is_lost(subject, path, fault.overwrite, may_be_new=True)

    subject, chance = trial.subject, random.Random(trial.seed)
    kills: list[Fault] = []
    for mode in modes(subject):
        path = prepare(subject, trial.path(), mode)
        touches_path = elsewhere(_save_until, subject, path, Fault(mode, "never", -1))
        steps = _riskiest_first(touches_path, chance)[: trial.examples // 2]
        faults = [Fault(mode, "kill at step", at) for at in sorted(steps)]
        trial.each([Fault(mode, "kill at size", _LIMITS[1]), *faults], check)
    require(kills, "no save could be killed")
    trial.note = f"{len(kills)} kills"


def _riskiest_first(touches_path: list[bool], chance: random.Random) -> list[int]:
    """Shuffle a save's steps. Those that touch its path, or follow one that does, come first."""
    risky, others = [], []
    for step in sorted(range(len(touches_path)), key=lambda _: chance.random()):
        if touches_path[step] or (step > 0 and touches_path[step - 1]):
            risky.append(step)
        else:
            others.append(step)
    return risky + others


def _save_until(subject: Subject, path: Path, fault: Fault) -> list[bool]:
    """Save, and die on the way. A survivor says of each step whether it touched the path."""
    steps: list[bool] = []

    def step(touches: bool = False) -> None:
        if fault.kind == "kill at step" and len(steps) >= fault.at:
            os.kill(os.getpid(), signal.SIGKILL)
        steps.append(touches)

    if fault.kind == "kill at size":
        # The kernel then ends the process inside a write, even one that native code makes.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (fault.at, fault.at))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    before_each_change(lambda _, names: step(any(name.startswith(str(path)) for name in names)))
    save(subject, path, watched(NEW, step), overwrite=fault.overwrite)
    return steps
