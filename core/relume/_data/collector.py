"""Python's cycle collector would take half the time of a checkpoint with many small leaves."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_earlier: list[bool] = []
"""The setting that each open block found. The first is the program's own."""


@contextmanager
def collecting(enabled: bool) -> Iterator[bool]:
    """Set the collector for a while, and give its earlier setting.

    Only on the main thread: beside any other, training goes on and needs its garbage collected.
    """
    before = gc.isenabled()
    if threading.current_thread() is not threading.main_thread():
        yield before
        return
    depth = len(_earlier)
    try:
        _earlier.append(before)
        _set(enabled)
        yield before
    finally:
        _set(before)
        del _earlier[depth:]


def _set(enabled: bool) -> None:
    if enabled:
        gc.enable()
    else:
        gc.disable()


def _restore_in_child() -> None:
    """A worker that is forked inside a block never reaches its end."""
    if _earlier:
        _set(_earlier[0])
        _earlier.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_in_child)
