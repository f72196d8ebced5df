"""Watches what a backend asks of the disk through Python, and makes it fail."""

import builtins
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.truncate"}
_SYNCS = [name for name in ("fsync", "fdatasync") if hasattr(os, name)]


def stop_waiting_for_syncs() -> None:
    """Make a sync only look at its file. No power is cut, and a slow disk would double a run.

    Call it before a backend is imported, which may take the function by name.
    """
    for name in _SYNCS:
        setattr(os, name, _only_look)


def _only_look(file: Any) -> None:
    _status(file)


def _status(file: Any) -> os.stat_result:
    return os.fstat(file if isinstance(file, int) else file.fileno())


def before_each_change(listener: Callable[[str, list[str]], object]) -> None:
    """Tell of each file or folder that is about to be made, moved or removed, with the names.

    It lasts for as long as the process does.
    """

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _CHANGES or (event == "open" and arguments[2] & (os.O_CREAT | os.O_TRUNC)):
            paths = [name for name in arguments if isinstance(name, str | bytes | os.PathLike)]
            listener(event, [*map(os.fsdecode, paths)])

    sys.dont_write_bytecode = True
    sys.addaudithook(audit)


@contextmanager
def before_each_sync(listener: Callable[[os.stat_result], object]) -> Iterator[None]:
    """Tell of each file or folder that is about to be synced."""

    def sync(real: Any, file: Any) -> None:
        listener(_status(file))
        real(file)

    reals = {name: getattr(os, name) for name in _SYNCS}
    with ExitStack() as patches:
        # A module may have imported the function by name.
        for module in [*sys.modules.values()]:
            for name, real in reals.items():
                if type(module) is type(os) and vars(module).get(name) is real:
                    patches.enter_context(mock.patch.object(module, name, partial(sync, real)))
        yield


@contextmanager
def before_each_read(folder: Path, listener: Callable[[], object]) -> Iterator[None]:
    """Tell of each time that a file in a folder is about to be opened or read."""
    watched = {file.stat().st_ino for file in folder.rglob("*") if file.is_file()}
    real_open = io.open

    def is_watched(file: Any) -> bool:
        with suppress(OSError, TypeError, ValueError):
            return os.stat(file).st_ino in watched
        return False

    def told(real: Callable[..., Any], applies: Callable[[Any], bool]) -> Callable[..., Any]:
        def call(first: Any, *arguments: Any, **options: Any) -> Any:
            if applies(first):
                listener()
            return real(first, *arguments, **options)

        return call

    methods = ("read", "read1", "readinto", "readinto1", "readline")
    reads = {name: told(getattr(io.BufferedReader, name), lambda _: True) for name in methods}
    watched_file = type("WatchedFile", (io.BufferedReader,), reads)

    def open_file(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if mode != "rb" or not is_watched(file):
            return real_open(file, mode, *arguments, **options)
        listener()
        return watched_file(io.FileIO(file, closefd=options.get("closefd", True)))

    with ExitStack() as patches:
        for module in (builtins, io):
            patches.enter_context(mock.patch.object(module, "open", open_file))
        for name in {"read", "readv", "pread", "preadv"} & set(dir(os)):
            patches.enter_context(mock.patch.object(os, name, told(getattr(os, name), is_watched)))
        yield
