"""Other processes: ones that start afresh, and ones to kill.

On Linux they are forked from a second interpreter that has imported the backend and done nothing
else. So they share no state with this one, and the import is paid for once.
"""

import faulthandler
import multiprocessing
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from relume_conformance._harness.errors import Failure, explain

T = TypeVar("T")

HANG_SECONDS = 300
"""How long one example may take. Other processes get half, so that theirs is the hang reported."""

_FORKS = sys.platform == "linux"
_context: Any = multiprocessing.get_context("forkserver" if _FORKS else "spawn")


class Died(Failure):
    """A process ended in the middle of a call. A negative `status` is the signal that ended it."""

    def __init__(self, rank: int, status: int | None) -> None:
        super().__init__(f"process {rank} ended with status {status}")
        self.status = status


def warm_up(modules: list[str]) -> None:
    """Begin the imports that the other processes need, while this one does its own."""
    if _FORKS:
        _context.set_forkserver_preload(modules)
        forkserver.ensure_running()


class Processes:
    """Owns some new processes, which all run each call. A failure or `close` ends them all."""

    def __init__(self, size: int) -> None:
        self.size, self.alive = size, True
        self._pipes: list[Connection] = []
        self._processes: list[Any] = []
        for _ in range(size):
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_answer_calls, args=(theirs,))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def call(
        self, function: Callable[..., T], *arguments: object, watchdog: bool = True
    ) -> list[T]:
        """Give `function(rank, *arguments)` from each process. A failure of one ends them all."""
        results: dict[Any, T] = {}
        try:
            for rank, pipe in enumerate(self._pipes):
                pipe.send((function, (rank, *arguments), watchdog))
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                ready = wait(waiting)
                for rank, pipe in enumerate(self._pipes):
                    if pipe in ready:
                        results[pipe] = self._result(rank)
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self._pipes]

    def _result(self, rank: int) -> Any:
        try:
            problem, result = self._pipes[rank].recv()
        except (EOFError, ConnectionError):
            self._processes[rank].join()
            raise Died(rank, self._processes[rank].exitcode) from None
        if problem:
            raise Failure(f"on rank {rank}: {problem}" if self.size > 1 else problem)
        return result

    def kill_last(self) -> None:
        process = self._processes.pop()
        process.kill()
        process.join()
        self._pipes.pop().close()

    def close(self) -> None:
        self.alive = False
        while self._processes:
            self.kill_last()


def _answer_calls(pipe: Connection) -> None:
    with suppress(EOFError, ConnectionError):
        while True:
            function, arguments, watchdog = pipe.recv()
            if watchdog:
                faulthandler.dump_traceback_later(HANG_SECONDS // 2, exit=True)
            try:
                reply = "", function(*arguments)
            except BaseException as error:
                reply = explain(error), None
            faulthandler.cancel_dump_traceback_later()
            pipe.send(reply)
    # A distributed library's exit hooks would wait for ranks that are gone.
    os._exit(0)


def elsewhere(function: Callable[..., T], *arguments: object) -> T:
    """Give `function(*arguments)` from a new process."""
    process = Processes(1)
    try:
        return process.call(_without_rank, function, *arguments)[0]  # type: ignore[no-any-return]
    finally:
        process.close()


def _without_rank(rank: int, function: Callable[..., Any], *arguments: object) -> Any:
    return function(*arguments)
