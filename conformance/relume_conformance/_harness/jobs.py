"""The job in which clauses on several ranks run. A worker keeps one, since ranks start slowly."""

import os
import socket
from contextlib import ExitStack

from relume_conformance._harness import network
from relume_conformance._harness.errors import CannotRun, Failure
from relume_conformance._harness.processes import Processes
from relume_conformance._harness.subject import Subject, roles

RANKS = 2

_running: dict[Subject, Processes] = {}
"""At most one job, under the subject that it was started for."""


def job(subject: Subject) -> Processes:
    """Give two ranks of this group, or of its backend's first. With no group, give one process."""
    candidates = [subject, *roles(subject.backend)]
    group = next((one for one in candidates if one.role == "group"), None)
    key = group or subject
    if key not in _running or not _running[key].alive:
        for earlier in _running.values():
            earlier.close()
        _running.clear()
        _running[key] = _start_ranks(group) if group else Processes(1)
    return _running[key]


def _start_ranks(group: Subject) -> Processes:
    needs_isolation = getattr(group.kit, "listens_everywhere", False)
    ranks = Processes(RANKS)
    if needs_isolation:
        _isolate(ranks, group)
    ranks.call(_join, group, _free_ports(RANKS))
    return ranks


def _isolate(ranks: Processes, group: Subject) -> None:
    try:
        # The watchdog is a thread, and a process with two cannot change its network.
        creator = ranks.call(_create_network, watchdog=False)[0]
        ranks.call(_enter_network, creator, watchdog=False)
    except Failure as error:
        cause = str(error).partition("\n")[0]
        raise CannotRun(
            f"the servers of {group.name!r} listen on every interface, so they need a private "
            f"network, and none can be had here ({cause}); use Linux with user namespaces allowed"
        ) from error


def _create_network(rank: int) -> int | None:
    return network.create() if rank == 0 else None


def _enter_network(rank: int, creator: int) -> None:
    if rank != 0:
        network.enter(creator)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def _join(rank: int, group: Subject, ports: list[int]) -> None:
    os.environ["no_grpc_proxy"] = "127.0.0.1"  # noqa: SIM112
    group.kit.join(rank, len(ports), ports)
