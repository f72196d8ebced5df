"""Starts and ends the process in which clauses run. `serve` is that process's side."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec

from relume_conformance._runner.report import Result, Task

_LOG_CHARACTERS = 3000
_SERVE = "import sys; from relume_conformance._runner.serve import serve; serve(sys.argv[1])"


class Worker:
    """Owns one process, all that it starts, and its scratch folder.

    The process starts with the first task, and again after a task that has ended it.
    """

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
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=scratch,
                env=environment,
                start_new_session=True,
            )
        return self._process

    def kill(self) -> None:
        """End the process, and all that it started. Any thread may call this."""
        if process := self._process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

    def close(self) -> None:
        if process := self._process:
            with process:
                self.kill()
                self._process = None
            self._scratch.cleanup()
