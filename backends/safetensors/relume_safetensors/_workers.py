"""Runs one task for each window on a few threads, each with an aligned buffer of its own."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import Lock, Thread
from typing import TypeVar

from relume_safetensors._layout import ALIGNMENT, WINDOW

T = TypeVar("T")


def run_all(work: Callable[[T, memoryview], None], tasks: Sequence[T], threads: int) -> None:
    """Do every task, or raise the first error. No work outlives the call, even after Ctrl-C."""
    queue = iter(tasks)
    errors: list[BaseException] = []

    def drain(busy: Lock) -> None:
        with busy:
            try:
                buffer = memoryview(mmap.mmap(-1, WINDOW + ALIGNMENT))
                for task in queue:
                    if errors:
                        return
                    work(task, buffer)
            except BaseException as error:
                errors.append(error)

    # Ctrl-C can interrupt Thread.start and fool Thread.join, so each thread holds a lock instead.
    locks = [Lock() for _ in range(min(threads, len(tasks)) - 1)]
    others = [Thread(target=drain, args=[lock], name="relume-io") for lock in locks]
    try:
        # Python starts no thread while it exits, and a pending save must finish even then.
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


def _wait(locks: list[Lock], threads: list[Thread]) -> None:
    for lock, thread in zip(locks, threads, strict=True):
        with lock:
            pass
        if thread.is_alive():
            thread.join()
