"""Lists the tasks for a backend, and has a worker process carry them out."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import msgspec

import relume
from relume_conformance._report import Result, Task
from relume_conformance._subject import Subject, roles

DEFAULT_SEED = 0
DEFAULT_EXAMPLES = 20
MIN_EXAMPLES = 10
_LOG_CHARACTERS = 3000
_SERVE = "import sys; from relume_conformance._worker import serve; serve(sys.argv[1])"


class CannotRun(Exception):
    """There can be no verdict."""


def plan(backend: str, seed: int | None, examples: int | None) -> list[Task]:
    seed = DEFAULT_SEED if seed is None else seed
    examples = DEFAULT_EXAMPLES if examples is None else examples
    if examples < MIN_EXAMPLES:
        raise CannotRun(f"{examples} examples prove too little; ask for {MIN_EXAMPLES} or more")
    if os.name != "posix":
        raise CannotRun(
            "the suite kills processes and limits file sizes, so it needs a POSIX system"
        )
    if not find_spec("hypothesis"):
        raise CannotRun("the suite needs Hypothesis; install relume[conformance]")
    from relume_conformance._checks import CLAUSES

    return [
        Task(*subject, clause.number, clause.title, seed, examples)
        for subject in [Subject(backend, "plugin", backend), *_available_roles(backend)]
        for clause in CLAUSES.values()
        if clause.role == subject.role
    ]


def _available_roles(backend: str) -> list[Subject]:
    try:
        installed = relume.backends()
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        raise CannotRun(f"a plugin raised {error!r} as it was loaded") from error
    if backend not in installed:
        raise CannotRun(f"no backend is named {backend!r}; choose from {', '.join(installed)}")
    for subject in roles(backend):
        if not (spec := subject.spec).available:
            needs = " and ".join(spec.requires)
            raise CannotRun(f"{backend!r} needs {needs}; install {spec.extra or needs}")
    return roles(backend)


class Worker:
    """Starts a process for the first task, and another after each task that ends one."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, task: Task) -> Result:
        process = self._process or self._start()
        assert process.stdin and process.stdout
        logged = self._log.stat().st_size
        try:
            with suppress(BrokenPipeError):
                os.write(process.stdin.fileno(), msgspec.json.encode(task) + b"\n")
            if line := process.stdout.readline():
                return msgspec.json.decode(line, type=Result)
            status = process.wait()
        except BaseException:
            self.close()
            raise
        output = self._log.read_bytes()[logged:].decode(errors="replace")[-_LOG_CHARACTERS:]
        self.close()
        return Result(task, "fail", problem=f"it crashed or hung, with status {status}\n{output}")

    def _start(self) -> "subprocess.Popen[bytes]":
        self._scratch = tempfile.TemporaryDirectory(prefix="relume-", ignore_cleanup_errors=True)
        scratch = os.path.realpath(self._scratch.name)
        self._log = Path(scratch, "output")
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            # A format that names things by their hash must not get away with it.
            "PYTHONHASHSEED": "random",
            "HYPOTHESIS_STORAGE_DIRECTORY": os.path.join(scratch, "hypothesis"),
            "TMPDIR": scratch,
        }
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _SERVE, scratch],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log,
                cwd=scratch, env=environment, start_new_session=True,
            )  # fmt: skip
        return self._process

    def close(self) -> None:
        """End the process, and all that it started."""
        if process := self._process:
            self._process = None
            with process, suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            self._scratch.cleanup()
