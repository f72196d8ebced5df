"""Clauses on saves that meet another checkpoint, fail or are killed."""

import os
import random
import resource
import signal
import sys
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
from relume_conformance._harness.errors import Failure
from relume_conformance._harness.processes import Died, elsewhere
from relume_conformance._harness.subject import Subject
from relume_conformance._harness.trial import Trial
from relume_conformance._inputs.samples import noise, small_state
from relume_conformance._inputs.sharded import fail_at, watched

_OLD, _NEW = small_state(1), small_state(2)
_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.truncate"}
_LIMITS = (64, 6000, 16000)
"""File sizes at which a write stops: in a header, and early and late in the largest array."""


@needs_write
def spares_existing(trial: Trial) -> None:
    def saving_twice() -> None:
        path = saved(trial, _OLD)
        before = files(path)
        with refused(relume.ExistsError, "a second save without overwrite"):
            save(trial.subject, path, _NEW)
        require(files(path.parent) == before, "a refused save changed the files")

    def losing_a_race() -> None:
        def rival_finishes_at_first_read() -> None:
            if next(reads) == 0:
                duplicate(rival, path)

        rival, path, reads = saved(trial, _OLD), trial.path(), count()
        with refused(relume.ExistsError, "a save that another finishes before"):
            save(trial.subject, path, watched(_NEW, rival_finishes_at_first_read))
        holds(path, _OLD, "the checkpoint that won a race")

    trial.once(saving_twice)
    trial.once(losing_a_race)


@needs_write
def overwrites(trial: Trial) -> None:
    def refusing() -> None:
        path = saved(trial, _OLD)
        before = files(path)
        with refused(relume.UnsupportedError, "overwriting"):
            save(trial.subject, path, _NEW, overwrite=True)
        require(files(path.parent) == before, "a refused save changed the files")
        holds(saved(trial, _NEW, overwrite=True), _NEW, "a save with nothing to overwrite")

    def replacing() -> None:
        larger = _OLD | {"more": noise(0, (1 << 16,))}
        path = saved(trial, larger, overwrite=True)
        holds(path, larger, "the first checkpoint")
        save(trial.subject, path, _NEW, overwrite=True)
        holds(path, _NEW, "the overwritten checkpoint")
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


def _modes(subject: Subject) -> list[bool]:
    return [False, True] if subject.declares("overwrite") else [False]


def _prepare(subject: Subject, path: Path, overwrite: bool) -> Path:
    if overwrite:
        save(subject, path, _OLD)
    return path


def _nothing_is_lost(subject: Subject, path: Path, overwrite: bool, *, may_be_new: bool) -> None:
    """Require that a broken save left a whole checkpoint or none, and that the next one works."""
    try:
        with relume.open(path) as checkpoint:
            is_new = "layer_2/kernel" in checkpoint.leaves
    except relume.NotFoundError as error:
        require(not overwrite, f"the old checkpoint is gone: {error}")
    else:
        require(may_be_new or (overwrite and not is_new), "the failed save left a checkpoint")
        holds(path, _NEW if is_new else _OLD, "the checkpoint that is left")
        if not subject.declares("overwrite"):
            return
        overwrite = True
    save(subject, path, small_state(3), overwrite=overwrite)
    holds(path, small_state(3), "the next save")


@needs_write
def failed_save(trial: Trial) -> None:
    def unreadable(fault: Fault) -> None:
        path = _prepare(subject, trial.path(), fault.overwrite)
        with refused(OSError, "a save whose array cannot be read"):
            save(subject, path, watched(_NEW, fail_at(fault.at)), overwrite=fault.overwrite)
        _nothing_is_lost(subject, path, fault.overwrite, may_be_new=False)

    def disk_full(fault: Fault) -> None:
        path = _prepare(subject, trial.path(), fault.overwrite)
        failed = elsewhere(_save_within, subject, path, fault)
        require(failed or fault.at > _LIMITS[0], "the save raised nothing, and could write nothing")
        if failed:
            _nothing_is_lost(subject, path, fault.overwrite, may_be_new=False)
        else:
            holds(path, _NEW, "a save that raised nothing on a full disk")

    subject, modes = trial.subject, _modes(trial.subject)
    reads = mock.Mock()
    saved(trial, watched(_NEW, reads))
    first_and_last = sorted({0, reads.call_count - 1})
    trial.each(
        [Fault(mode, "read number", at) for mode in modes for at in first_and_last], unreadable
    )
    trial.each([Fault(mode, "size limit", at) for mode in modes for at in _LIMITS], disk_full)


def _save_within(subject: Subject, path: Path, fault: Fault) -> bool:
    """Save with a limit on the size of files, and say whether that failed."""
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_FSIZE, (fault.at, fault.at))
    try:
        save(subject, path, _NEW, overwrite=fault.overwrite)
    except OSError:
        return True
    except Exception as error:
        raise Failure(f"a full disk must raise OSError, and raised {error!r}") from error
    return False


@needs_write
def killed_save(trial: Trial) -> None:
    def check(fault: Fault) -> None:
        path = _prepare(subject, trial.path(), fault.overwrite)
        try:
            elsewhere(_save_until, subject, path, fault)
        except Died as death:
            if death.status not in (-signal.SIGKILL, -signal.SIGXFSZ):
                raise
            kills.append(fault)
        _nothing_is_lost(subject, path, fault.overwrite, may_be_new=True)

    subject, chance = trial.subject, random.Random(trial.seed)
    kills: list[Fault] = []
    for mode in _modes(subject):
        path = _prepare(subject, trial.path(), mode)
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

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _CHANGES or (event == "open" and arguments[2] & (os.O_CREAT | os.O_TRUNC)):
            names = [os.fsdecode(name) for name in arguments if isinstance(name, str | os.PathLike)]
            step(any(name.startswith(str(path)) for name in names))

    sys.dont_write_bytecode = True
    if fault.kind == "kill at size":
        # The kernel then ends the process inside a write, even one that native code makes.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (fault.at, fault.at))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    sys.addaudithook(audit)
    save(subject, path, watched(_NEW, step), overwrite=fault.overwrite)
    return steps
