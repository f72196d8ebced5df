"""Lets the threads of a process use a run one at a time."""

import os
import threading
from typing import Any


class Turn:
    """A re-entrant lock that, unlike a plain one, is free in a fork and in a pickled copy."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Turn, ()

    def __enter__(self) -> None:
        self._locks.setdefault(os.getpid(), threading.RLock()).acquire()

    def __exit__(self, *error: object) -> None:
        self._locks[os.getpid()].release()
