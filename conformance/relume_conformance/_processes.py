"""Other processes: new ones, ones to kill, and the ranks of a job.

On Linux they are forked from a second interpreter that has imported the backend and done nothing
else. So they share no state with this one, and the import is paid for once.
"""

import faulthandler
import multiprocessing
import os
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from relume_conformance import _network
from relume_conformance._compare import Failure
from relume_conformance._runner import CannotRun
from relume_conformance._subject import Subject, modules, roles
from relume_conformance._trial import HANG_SECONDS, explain

T = TypeVar("T")

_FORKS = sys.platform == "linux"
_context: Any = multiprocessing.get_context("forkserver" if _FORKS else "spawn")


class Died(Failure):
    def __init__(self, rank: int, status: int | None) -> None:
        super().__init__(f"process {rank} ended with status {status}")
        self.status = status


def warm_up(backend: str) -> None:
    """Begin the imports that the other processes need, while this one does its own."""
    if _FORKS:
        _context.set_forkserver_preload([*modules(backend), "relume_conformance._preload"])
        forkserver.ensure_running()


class Crew:
    """New processes that all run each call."""

    def __init__(self, size: int) -> None:
        self.size, self.alive = size, True
        self._pipes, self._processes = [], []
        for _ in range(size):
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_obey, args=(theirs,))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def call(self, function: Callable[..., T], *arguments: object) -> list[T]:
        """Give `function(rank, *arguments)` from each process. A failure of one ends them all."""
        results = {}
        try:
            for rank, pipe in enumerate(self._pipes):
                pipe.send((function, (rank, *arguments)))
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                for pipe in wait(waiting):
                    results[pipe] = self._result(self._pipes.index(pipe))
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


def _obey(pipe: Connection) -> None:
    with suppress(EOFError, ConnectionError):
        while True:
            function, arguments = pipe.recv()
            # The watchdog is a thread, and a process with two cannot change its network.
            if function not in (_create_network, _enter_network):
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
    crew = Crew(1)
    try:
        return crew.call(_without_rank, function, *arguments)[0]  # type: ignore[no-any-return]
    finally:
        crew.close()


def _without_rank(rank: int, function: Callable[..., Any], *arguments: object) -> Any:
    return function(*arguments)


_jobs: dict[Subject, Crew] = {}


def job(subject: Subject) -> Crew:
    """Give two ranks of this group, or of its backend's first. With no group, give one process."""
    groups = (role for role in (subject, *roles(subject.backend)) if role.role == "group")
    group = next(groups, None)
    key = group or subject
    if key not in _jobs or not _jobs[key].alive:
        while _jobs:
            _jobs.popitem()[1].close()
        crew = _jobs[key] = Crew(2 if group else 1)
        if group:
            if getattr(group.kit, "listens_everywhere", False):
                _isolate(crew, group)
            crew.call(_join, group, _free_ports(crew.size))
    return _jobs[key]


def _isolate(crew: Crew, group: Subject) -> None:
    try:
        creator = crew.call(_create_network)[0]
        crew.call(_enter_network, creator)
    except Failure as error:
        cause = str(error).partition("\n")[0]
        raise CannotRun(
            f"the servers of {group.name!r} listen on every interface, so they need a private "
            f"network, and none can be had here ({cause}); use Linux with user namespaces allowed"
        ) from error


def _create_network(rank: int) -> int | None:
    return None if rank else _network.create()


def _enter_network(rank: int, creator: int) -> None:
    if rank:
        _network.enter(creator)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def _join(rank: int, group: Subject, ports: list[int]) -> None:
    os.environ["no_grpc_proxy"] = "127.0.0.1"  # noqa: SIM112
    group.kit.join(rank, len(ports), ports)
