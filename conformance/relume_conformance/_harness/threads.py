"""Threads that really interleave, so that a race shows on a machine with one free core."""

import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Condition
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

_PAUSES = 1500
"""For each thread. A backend that runs many lines goes on at full speed after so many."""
_PATIENCE_SECONDS = [0.05] * 10
"""How long a thread waits for another's next line, the first times that none comes."""
_BRIEF_SECONDS = 1e-4


class _Turns:
    """Lets threads run a line each in turn. One whose partners wait for its lock goes on alone."""

    def __init__(self, threads: int) -> None:
        self._running, self._changed = threads, Condition()
        self._patience = list(_PATIENCE_SECONDS)

    def give_way(self) -> None:
        with self._changed:
            self._changed.notify()
            seconds = self._patience[-1] if self._patience else _BRIEF_SECONDS
            if self._running > 1 and not self._changed.wait(seconds) and self._patience:
                self._patience.pop()

    def leave(self) -> None:
        with self._changed:
            self._running -= 1
            self._changed.notify()


def on_another_thread(call: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


def interleaved(calls: Sequence[Callable[[], T]], objects: Iterable[object]) -> list[T]:
    """Make the calls at once. Each pauses at every line in the packages of these objects."""
    modules = {kind.__module__ for value in objects for kind in type(value).__mro__}
    # Of relume itself, only the base classes are a part of the backend.
    packages = {module.partition(".")[0] for module in modules} - {"relume"}
    start, turns = Barrier(len(calls)), _Turns(len(calls))

    def run(call: Callable[[], T]) -> T:
        pauses = iter(range(_PAUSES))

        def pause(frame: FrameType, event: str, argument: object) -> Any:
            module = str(frame.f_globals.get("__name__"))
            if module not in modules and module.partition(".")[0] not in packages:
                return None
            if next(pauses, None) is None:
                sys.settrace(None)
            turns.give_way()
            return pause

        start.wait()
        sys.settrace(pause)
        try:
            return call()
        finally:
            sys.settrace(None)
            turns.leave()

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(run, calls))
