"""Keeps a data loader's workers alive through a preemption, so that the loop can reach its save.

Launchers and schedulers signal every process, and a loader raises when one of its workers dies. A
worker sets its own handlers, so it is started with the signals blocked instead: that lasts through
fork and exec, and covers all its threads. It stays in its process group, where Ctrl-C and SIGKILL
reach it, and it ends when its parent dismisses it or is gone.
"""

from __future__ import annotations

import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

_WORKER_MODULES = {"torch.utils.data._utils.worker", "torchdata.stateful_dataloader.worker"}
"""A process is a loader's worker if the function that it runs is from one of these."""
_WORKER_NAME = b"pt_data_worker\n"
"""What one that is running calls itself, from just after its start."""
_NAMING_SECONDS = 1
_POLL_SECONDS = 0.5
_PATIENCE_SECONDS = 5
_log = logging.getLogger("relume")


class Shield:
    """While it has `holders`, each worker that is started is shielded for its whole life."""

    def __init__(self, signals: list[int]) -> None:
        self.holders: weakref.WeakSet[object] = weakref.WeakSet()
        self._signals = signals
        self._is_installed = False
        self._seen: weakref.WeakSet[BaseProcess] = weakref.WeakSet()
        """The processes that are shielded, or that nothing more can be done for."""

    def install(self) -> None:
        """Wrap `Process.start` for good, since others may wrap it in turn."""
        if self._is_installed or not hasattr(signal, "pthread_sigmask"):
            return
        plain_start = BaseProcess.start

        def start(process: Any) -> None:
            target = getattr(process, "_target", None)
            if self.holders and getattr(target, "__module__", None) in _WORKER_MODULES:
                self._start_worker(process, plain_start)
            else:
                plain_start(process)

        BaseProcess.start = start  # type: ignore[method-assign, assignment]
        self._is_installed = True

    def adopt_early_workers(self) -> None:
        """A running worker's mask is out of reach, but a forked one can leave the process group."""
        if not self._is_installed or not _WORKER_MODULES & sys.modules.keys():
            return
        children = multiprocessing.active_children()
        early = [child for child in children if child.daemon and child not in self._seen]
        self._seen.update(early)
        deadline = time.monotonic() + _NAMING_SECONDS
        for child in early:
            with suppress(OSError):
                if child.pid and _is_named_as_worker(child.pid, deadline):
                    os.setpgid(child.pid, child.pid)
        if early:
            _log.warning(
                "worker processes were started before the run began to listen. If they are a "
                "DataLoader's, a preemption may kill them, and the loop with them; iterate the "
                "loader after run.resume, or inside the run's `with` block"
            )

    def _start_worker(self, process: Any, plain_start: Callable[[BaseProcess], None]) -> None:
        method = getattr(process, "_start_method", None) or multiprocessing.get_start_method()
        if method == "forkserver":
            # The signal would kill the server too, and a worker ends with it. A spawned worker is
            # given the same pickled arguments, and needs no server.
            process._Popen = multiprocessing.get_context("spawn").Process._Popen
        dismissal, dismiss = multiprocessing.Pipe(duplex=False)
        process._target = partial(_work, process._target, os.getpid(), dismissal, self._signals)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
            plain_start(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        # The loader, and multiprocessing at exit, end a worker with this. SIGTERM no longer would.
        child = process._popen
        child.terminate = partial(_terminate, weakref.proxy(child), dismiss, dismissal)
        self._seen.add(process)


def _is_named_as_worker(process_id: int, deadline: float) -> bool:
    while Path(f"/proc/{process_id}/comm").read_bytes() != _WORKER_NAME:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def _terminate(child: Any, dismiss: Connection, dismissal: Connection) -> None:
    """End a worker. Since the reading end is held here too, a dead one causes no SIGPIPE."""
    if not dismissal.poll():
        dismiss.send_bytes(b"")
    if child.wait(_PATIENCE_SECONDS) is None:
        child.kill()


def _work(
    target: Callable[..., object],
    parent: int,
    dismissal: Connection,
    signals: list[int],
    /,
    *arguments: object,
    **options: object,
) -> None:
    """Run in the worker, around the loader's own function."""
    # What the dataset starts inherits the mask, and the dataset must still be able to end it.
    subprocess.Popen.terminate = subprocess.Popen.kill  # type: ignore[method-assign]
    os.register_at_fork(after_in_child=partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, signals))
    threading.Thread(target=_watch, args=[parent, dismissal], daemon=True).start()
    target(*arguments, **options)


def _watch(parent: int, dismissal: Connection) -> None:
    with suppress(OSError):
        while os.getppid() == parent and not dismissal.poll(_POLL_SECONDS):
            pass
        # The loader takes any other status for a crash.
        os._exit(0)
