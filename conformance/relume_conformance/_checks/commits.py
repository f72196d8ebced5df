"""Clauses on saves that meet another checkpoint, fail or are killed."""

import errno
import os
import random
import resource
import signal
import sys
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import relume
from relume_conformance._checks.storage import (
    duplicate,
    files,
    holds,
    is_read_only,
    save,
    saved,
    small_state,
)
from relume_conformance._compare import Failure, refused, require
from relume_conformance._processes import Died, elsewhere
from relume_conformance._samples import Sharded, noise
from relume_conformance._subject import Subject
from relume_conformance._trial import Trial

_OLD, _NEW = small_state(1), small_state(2)
_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.truncate"}
_LIMITS = (64, 6000, 16000)
"""File sizes at which a write stops: in a header, and early and late in the largest array."""


def watched(state: dict[str, Any], on_read: Callable[[], object]) -> dict[str, Any]:
    return state | {"big": Sharded(state["big"], on_read=on_read)}


def fail_at(reads: int) -> Callable[[], None]:
    """Give a function that raises from its call number `reads` on, counting from 0."""
    calls = count()

    def read() -> None:
        if next(calls) >= reads:
            raise OSError(errno.EIO, "the array's device failed")

    return read


def spares_existing(trial: Trial) -> None:
    def saving_twice() -> None:
        before = files(path := saved(trial, _OLD))
        with refused(relume.ExistsError, "a second save without overwrite"):
            save(trial.subject, path, _NEW)
        require(files(path.parent) == before, "a refused save changed the files")

    def losing_a_race() -> None:
        rival, path, calls = saved(trial, _OLD), trial.path(), count()
        with refused(relume.ExistsError, "a save that another finishes before"):
            save(trial.subject, path, watched(_NEW, lambda: next(calls) or duplicate(rival, path)))
        holds(path, _OLD, "the checkpoint that won a race")

    if not is_read_only(trial):
        trial.once(saving_twice)
        trial.once(losing_a_race)


def overwrites(trial: Trial) -> None:
    def refusing() -> None:
        before = files(path := saved(trial, _OLD))
        with refused(relume.UnsupportedError, "overwriting"):
            save(trial.subject, path, _NEW, overwrite=True)
        require(files(path.parent) == before, "a refused save changed the files")
        holds(saved(trial, _NEW, overwrite=True), _NEW, "a save with nothing to overwrite")

    def replacing() -> None:
        larger = _OLD | {"more": noise(0, (1 << 16,))}
        holds(path := saved(trial, larger, overwrite=True), larger, "the first checkpoint")
        save(trial.subject, path, _NEW, overwrite=True)
        holds(path, _NEW, "the overwritten checkpoint")
        size = sum(map(len, files(path.parent).values()))
        require(size < larger["more"].nbytes, "the old data is still on the disk")

    if not is_read_only(trial):
        trial.once(refusing if trial.lacks("overwrite") else replacing)


class Fault(NamedTuple):
    overwrite: bool
    kind: str
    at: int


def _modes(subject: Subject) -> list[bool]:
    return [False, True] if subject.declares("overwrite") else [False]


def _prepare(subject: Subject, path: Path, overwrite: bool) -> Path:
    if overwrite:
        save(subject, path, _OLD)
    return path


def _nothing_is_lost(subject: Subject, path: Path, overwrite: bool, *, may_be_new: bool) -> None:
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

    if is_read_only(trial):
        return
    subject, reads = trial.subject, count()
    saved(trial, watched(_NEW, reads.__next__))
    moments, modes = sorted({0, next(reads) - 1}), _modes(subject)
    trial.each([Fault(mode, "read number", at) for mode in modes for at in moments], unreadable)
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

    if is_read_only(trial):
        return
    subject, kills, chance = trial.subject, list[Fault](), random.Random(trial.seed)
    for mode in _modes(subject):
        path = _prepare(subject, trial.path(), mode)
        moments = elsewhere(_save_until, subject, path, Fault(mode, "never", -1))
        # The steps that touch the checkpoint's own path, and the ones after them, come first.
        order = sorted(
            range(len(moments)),
            key=lambda at: (not any(moments[max(at - 1, 0) : at + 1]), chance.random()),
        )
        faults = [Fault(mode, "kill at step", at) for at in sorted(order[: trial.examples // 2])]
        trial.each([Fault(mode, "kill at size", _LIMITS[1]), *faults], check)
    require(kills, "no save could be killed")
    trial.note = f"{len(kills)} kills"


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
