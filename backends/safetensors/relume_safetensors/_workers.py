"""Runs one task for each window on a few threads, each with an aligned buffer of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import Lock, Thread
from typing import TypeVar

from relume_safetensors._buffers import window_buffer

T = TypeVar("T")


def run_all(
    work: Callable[[T, memoryview], None], tasks: Sequence[T], threads: int, spare: list[memoryview]
) -> None:
    """Do every task, or raise the first error. No work outlives the call, even after Ctrl-C.

    Buffers are taken from `spare` if it has any, and are put there afterwards.
    """
    if not tasks:
        return
    queue = iter(tasks)
    errors: list[BaseException] = []

    def drain(busy: Lock) -> None:
        with busy:
            try:
                buffer = _take(spare)
                for task in queue:
                    if errors:
                        return
                    work(task, buffer)
                spare.append(buffer)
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


def _take(spare: list[memoryview]) -> memoryview:
    with suppress(IndexError):
        return spare.pop()
    return window_buffer()


def _wait(locks: list[Lock], threads: list[Thread]) -> None:
    for lock, thread in zip(locks, threads, strict=True):
        with lock:
            pass
        if thread.is_alive():
            thread.join()
