"""Python's cycle collector would take half the time of a checkpoint with many small leaves."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collecting(enabled: bool) -> Iterator[bool]:
    """Set the collector for a while, and give its earlier setting.

    Only on the main thread: beside any other, training goes on and needs its garbage collected.
    """
    before = gc.isenabled()
    if threading.current_thread() is not threading.main_thread():
        yield before
        return
    _set(enabled)
    try:
        yield before
    finally:
        _set(before)


def _set(enabled: bool) -> None:
    if enabled:
        gc.enable()
    else:
        gc.disable()
