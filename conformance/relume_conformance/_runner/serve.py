"""The process in which clauses run, so that a backend can crash or hang only this one."""

import faulthandler
import gc
import os
import sys
import time
from contextlib import suppress
from functools import cache
from importlib.metadata import packages_distributions, version
from pathlib import Path

import msgspec

from relume_conformance._clauses.catalogue import CLAUSES
from relume_conformance._harness.compare import require
from relume_conformance._harness.disk import stop_waiting_for_syncs
from relume_conformance._harness.errors import CannotRun, explain
from relume_conformance._harness.generation import ignore_local_constants
from relume_conformance._harness.processes import HANG_SECONDS, warm_up
from relume_conformance._harness.subject import Subject, modules, roles
from relume_conformance._harness.trial import Finding, Trial
from relume_conformance._runner.report import Result, Task

_distributions = cache(packages_distributions)


def serve(scratch: str) -> None:
    """Answer each line of JSON on standard input with one on standard output."""
    # Move the pipes aside, so that a backend can neither read from them nor print to them.
    tasks, results = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    ignore_local_constants()
    stop_waiting_for_syncs()
    for line in tasks:
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        result = run_task(msgspec.json.decode(line, type=Task), Path(scratch))
        faulthandler.cancel_dump_traceback_later()
        results.write(msgspec.json.encode(result) + b"\n")
        results.flush()
    os._exit(0)


def run_task(task: Task, scratch: Path) -> Result:
    subject = Subject(task.backend, task.role, task.name)
    trial = Trial(subject, task.seed, task.examples, scratch, shrinks=task.shrinks)
    began = time.monotonic()
    versions = {}
    try:
        versions = _prepare(task.backend)
        CLAUSES[task.clause].check(trial)
        require(trial.ran or trial.not_shown or trial.undeclared, "no example ran")
    except CannotRun as error:
        return Result(task, "unrun", problem=str(error))
    except BaseException as error:
        finding: Finding | None = trial.finding or Finding(explain(error))
    else:
        finding = trial.finding
    seconds = time.monotonic() - began
    result = Result(task, "pass", ran=trial.ran, seconds=seconds, versions=versions)
    if finding:
        result.status, result.case = "fail", finding.case
        # JSON cannot carry a lone surrogate, and some of the awkward keys have one.
        result.problem = finding.problem.encode(errors="backslashreplace").decode()
    elif trial.undeclared:
        result.status, result.note = "undeclared", f"no {trial.undeclared}"
    else:
        result.status = "pass" if trial.ran else "unshown"
        result.note, result.not_shown = trial.note, trial.not_shown
    return result


@cache
def _prepare(backend: str) -> dict[str, str]:
    """Make the kits before anything else starts a framework, and give the frameworks' versions."""
    warm_up([f"{__package__}.before_preload", *modules(backend), f"{__package__}.preload"])
    gc.disable()  # What a framework imports stays, so collections need never go through it.
    for subject in roles(backend):
        # Whatever fails here does so again in the clauses that need it.
        with suppress(BaseException):
            if subject.spec.kit:
                _ = subject.kit
            _ = subject.implementation
    gc.freeze()
    gc.enable()
    versions: dict[str, str] = {}
    for subject in roles(backend):
        for name in subject.spec.requires:
            versions |= _versions_of(name)
    return versions


def _versions_of(module: str) -> dict[str, str]:
    if own := getattr(sys.modules.get(module), "__version__", None):
        return {module: str(own)}
    return {name: version(name) for name in _distributions().get(module, ())}
