"""A save on its own thread. It finishes before the process does, and its failure is never lost."""

import atexit
import ctypes
import logging
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache

_log = logging.getLogger("relume")
_unclaimed: set["Pending"] = set()
"""The saves that are in flight, or that failed and have not told anyone yet."""
_exit_hook_has_run = threading.Event()


class Pending:
    """One save, from the start of its thread until someone has claimed its outcome."""

    def __init__(self, work: Callable[[], None], path: str) -> None:
        self._work: Callable[[], None] | None = work
        self._path, self._process = path, os.getpid()
        self._error: BaseException | None = None
        self._working = threading.Lock()
        # An interrupted Thread.join can mark a running thread as ended. An event cannot be fooled.
        self._done = threading.Event()
        self._thread: threading.Thread | None = None
        """Set only once it is certain that the thread runs."""

    def start(self) -> None:
        _finish_before_thread_pools_close()
        _unclaimed.add(self)
        thread = threading.Thread(target=self._run, name="relume-save", daemon=False)
        # Python joins no thread that starts while it exits, and newer releases start none.
        if threading.main_thread().is_alive():
            with suppress(RuntimeError):
                thread.start()
                self._thread = thread
                return
        self._run()
        if _exit_hook_has_run.is_set():
            _report_at_exit()

    def _run(self) -> None:
        """Do the work, unless another thread has. Either way it is done when this returns."""
        with self._working:
            try:
                if self._work:
                    self._work()
                    _unclaimed.discard(self)
            except BaseException as error:
                error.add_note(f"This is the failure of the background save of {self._path}.")
                self._error = error
                # The next call may be an hour away.
                _log.error("the background save of %s failed: %r", self._path, error)
            finally:
                self._work = None
                self._done.set()

    def join(self) -> None:
        # A forked child has neither the thread nor any claim on its outcome.
        if self._process != os.getpid():
            return
        if self._thread:
            self._done.wait()
            self._thread.join()
        else:
            # Ctrl-C may have cut `start` short, before or after the thread began.
            self._run()

    def claim(self) -> BaseException | None:
        """Wait for the save, and take over the duty to report its failure."""
        self.join()
        _unclaimed.discard(self)
        error, self._error = self._error, None
        return error if self._process == os.getpid() else None


def _join_all() -> None:
    for pending in list(_unclaimed):
        pending.join()
    # A worker that multiprocessing forked may end without running any `atexit` hook.
    if multiprocessing.parent_process():
        _report_at_exit()


@cache
def _finish_before_thread_pools_close() -> None:
    """Clients of object stores need a thread pool, and those close before `atexit` runs."""
    import concurrent.futures.thread  # noqa: F401  It registers its own hook, and the later runs first.

    with suppress(AttributeError, RuntimeError):
        threading._register_atexit(_join_all)  # type: ignore[attr-defined]


@atexit.register
def _report_at_exit() -> None:
    _exit_hook_has_run.set()
    if errors := [error for pending in list(_unclaimed) if (error := pending.claim())]:
        try:
            for error in errors:
                traceback.print_exception(error)
        finally:
            _end_with_status_1()


def _end_with_status_1() -> None:
    """Python lets no exit hook set the status, and to exit now would skip the hooks of others.

    So the process's very last step is changed, which comes after those hooks and after its files
    are flushed: the C library's exit, or `os._exit` in a worker that multiprocessing forked.
    """
    exit_now = os._exit
    if sys.platform == "win32":
        logging.shutdown()
        sys.stderr.flush()
        sys.stdout.flush()
        exit_now(1)
    else:
        os._exit = lambda status: exit_now(status or 1)
        c_library = ctypes.CDLL(None)
        c_library["__cxa_atexit"](c_library["_exit"], ctypes.c_void_p(1), None)
