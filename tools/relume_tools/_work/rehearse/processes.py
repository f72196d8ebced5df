"""Starts a command, and later kills it with every process that came of it."""

import os
import secrets
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_MARK = "RELUME_REHEARSAL_MARK"
_SECONDS_BETWEEN_KILLS = 0.02
_SECONDS_TO_DIE = 60


class Family:
    """One command's process and its descendants.

    A process group would not do: torchrun gives each worker a session of its own. Nor would
    parentage alone, which ends when a parent dies. So all inherit a mark in their environment.
    """

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self._mark = secrets.token_hex(16)
        self._strangers = set(psutil.process_iter())
        with log.open("wb") as output:
            # In a session of its own it gets no Ctrl-C, which would have it save on its way out.
            self._first = subprocess.Popen(
                command,
                env={**os.environ, **environment, _MARK: self._mark},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def exit_code(self) -> int | None:
        return self._first.poll()

    def kill(self) -> None:
        """Send SIGKILL to all, and wait until none can write any more."""
        members: set[psutil.Process] = set()
        deadline = time.monotonic() + _SECONDS_TO_DIE
        while members := set(filter(_is_alive, members | self._members())):
            if time.monotonic() > deadline:
                ids = sorted(member.pid for member in members)
                raise OSError(f"the script's processes {ids} outlive SIGKILL; end them by hand")
            # A launcher goes before its workers, or it would start them again.
            for member in sorted(members, key=lambda member: member.create_time()):
                with suppress(psutil.Error):
                    member.kill()
            time.sleep(_SECONDS_BETWEEN_KILLS)
        self._first.wait()

    def _members(self) -> set[psutil.Process]:
        members = set()
        for process in set(psutil.process_iter()) - self._strangers:
            with suppress(psutil.Error, ProcessLookupError):
                if self._is_member(process):
                    members |= {process, *process.children(recursive=True)}
        return members

    def _is_member(self, process: psutil.Process) -> bool:
        is_in_session = os.getsid(process.pid) == self._first.pid
        return is_in_session or process.environ().get(_MARK) == self._mark


def _is_alive(process: psutil.Process) -> bool:
    try:
        # The first thread shows as a zombie while the others may still be writing.
        has_ended = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return process.is_running() and not has_ended
    except psutil.Error:
        return False
