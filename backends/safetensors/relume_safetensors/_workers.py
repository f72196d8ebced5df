"""Runs one task for each window on a few threads, each with an aligned buffer of its own."""

import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import Thread
from typing import TypeVar

from relume_safetensors._layout import ALIGNMENT, WINDOW

T = TypeVar("T")


def run_all(work: Callable[[T, memoryview], None], tasks: Sequence[T], threads: int) -> None:
    """Do every task, or raise the first error. No thread outlives the call."""
    queue = iter(tasks)
    errors: list[BaseException] = []

    def drain() -> None:
        try:
            buffer = memoryview(mmap.mmap(-1, WINDOW + ALIGNMENT))
            for task in queue:
                if errors:
                    return
                work(task, buffer)
        except BaseException as error:
            errors.append(error)

    started = []
    try:
        # Python starts no thread while it exits, and a pending save must finish even then.
        with suppress(RuntimeError):
            for _ in range(min(threads, len(tasks)) - 1):
                (thread := Thread(target=drain, name="relume-io")).start()
                started.append(thread)
        drain()
        for thread in started:
            thread.join()
    except BaseException as interrupt:
        errors.append(interrupt)
        for thread in started:
            thread.join()
    if errors:
        raise errors[0]
