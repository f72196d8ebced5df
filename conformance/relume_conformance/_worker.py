"""The process in which clauses run, so that a backend can crash or hang only this one."""

import faulthandler
import os
import sys
import time
from contextlib import suppress
from functools import cache
from importlib.metadata import packages_distributions, version
from pathlib import Path

import msgspec

from relume_conformance._checks import CLAUSES
from relume_conformance._compare import require
from relume_conformance._processes import warm_up
from relume_conformance._report import Result, Task
from relume_conformance._runner import CannotRun
from relume_conformance._subject import Subject, roles
from relume_conformance._trial import HANG_SECONDS, Trial, explain

_distributions = cache(packages_distributions)


def serve(scratch: str) -> None:
    """Answer each line of JSON on standard input with one on standard output."""
    tasks, results = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    for line in tasks:
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        result = _run(msgspec.json.decode(line, type=Task), Path(scratch))
        faulthandler.cancel_dump_traceback_later()
        results.write(msgspec.json.encode(result) + b"\n")
        results.flush()
    os._exit(0)


def _run(task: Task, scratch: Path) -> Result:
    subject = Subject(task.backend, task.role, task.name)
    trial, began = Trial(subject, task.seed, task.examples, scratch), time.monotonic()
    versions = {}
    try:
        versions = _prepare(task.backend)
        CLAUSES[task.clause].check(trial)
        require(trial.ran, "no example ran")
    except CannotRun as error:
        return Result(task, "unrun", problem=str(error))
    except BaseException as error:
        trial.problem = trial.problem or explain(error)
    passed = "undeclared" if trial.undeclared else "pass"
    note = f"no {trial.undeclared}" if trial.undeclared else trial.note
    return Result(
        task,
        status="fail" if trial.problem else passed,
        ran=trial.ran,
        seconds=time.monotonic() - began,
        note="" if trial.problem else note,
        problem=trial.problem.encode(errors="backslashreplace").decode(),
        case=trial.case,
        versions=versions,
    )


@cache
def _prepare(backend: str) -> dict[str, str]:
    """Make the kits before anything else starts a framework, and give the frameworks' versions."""
    warm_up(backend)
    versions: dict[str, str] = {}
    for subject in roles(backend):
        # Whatever fails here does so again in the clauses that need it.
        with suppress(BaseException):
            if subject.spec.kit:
                _ = subject.kit
            _ = subject.implementation
        for name in subject.spec.requires:
            versions |= _versions_of(name)
    return versions


def _versions_of(module: str) -> dict[str, str]:
    if own := getattr(sys.modules.get(module), "__version__", None):
        return {module: str(own)}
    return {name: version(name) for name in _distributions().get(module, ())}
