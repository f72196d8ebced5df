"""The one thread pool, for copies and I/O that release the interpreter's lock."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from threading import Lock, Thread
from typing import TypeVar

T = TypeVar("T")


def run_in_threads(work: Callable[[T], object], tasks: Sequence[T], threads: int) -> None:
    """Do every task on at most so many threads, the caller's among them, or raise the first error.

    Tasks start in order. No work outlives the call, even after Ctrl-C. Unlike the standard pool,
    this one still works while Python exits, which a pending save needs.
    """
    queue = iter(tasks)
    errors: list[BaseException] = []

    def drain(busy: Lock) -> None:
        with busy:
            try:
                for task in queue:
                    if errors:
                        return
                    work(task)
            except BaseException as error:
                errors.append(error)

    # Ctrl-C can interrupt Thread.start and fool Thread.join, so each thread holds a lock instead.
    locks = [Lock() for _ in range(min(threads, len(tasks)) - 1)]
    others = [
        Thread(target=copy_context().run, args=[drain, lock], name="relume-io") for lock in locks
    ]
    try:
        # Python starts no thread while it exits. The caller's then does all the work.
        with suppress(RuntimeError):
            for thread in others:
                thread.start()
        drain(Lock())
        _wait(locks, others)
    except BaseException as interrupt:
        errors.append(interrupt)
        _wait(locks, others)
    if errors:
        raise errors[0]


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _wait(locks: list[Lock], threads: list[Thread]) -> None:
    for lock, thread in zip(locks, threads, strict=True):
        with lock:
            pass
        if thread.is_alive():
            thread.join()
