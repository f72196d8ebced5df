"""Stands between Python and the file system, to watch, fail or hold up each operation."""

import builtins
import fcntl
import io
import os
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest.mock import patch

_BY_PATH = ("stat", "listdir", "mkdir", "rmdir", "unlink", "link", "rename", "replace")
_BY_DESCRIPTOR = ("fsync", "pwrite", "preadv", "posix_fallocate")


class Operation(NamedTuple):
    name: str
    path: str
    arguments: tuple = ()

    def __str__(self):
        return f"{self.name} {os.path.basename(self.path)}"


@contextmanager
def intercepted(root, around):
    """Have each operation on what is under `root` go through `around(operation, perform)`."""
    root, paths, real_open = str(root), {}, builtins.open

    def is_watched(path):
        return isinstance(path, str | os.PathLike) and os.fspath(path).startswith(root)

    class File(io.FileIO):
        def write(self, data):
            operation = Operation("write", self.name, (data, self.tell()))
            return around(operation, lambda: io.FileIO.write(self, data))

        def readinto(self, buffer):
            operation = Operation("read", self.name, (buffer, self.tell()))
            return around(operation, lambda: io.FileIO.readinto(self, buffer))

        def readall(self):
            return around(Operation("readall", self.name), super().readall)

        def close(self):
            if not self.closed:
                paths.pop(self.fileno(), None)
                try:
                    around(Operation("close", self.name), super().close)
                finally:
                    super().close()

    def open_file(path, mode="r", buffering=-1, *rest, **options):
        if not is_watched(path) or "b" not in mode:
            return real_open(path, mode, buffering, *rest, **options)
        path, name = os.fspath(path), "create" if {*mode} & {*"xw"} else "open"
        file = around(Operation(name, path), lambda: File(path, mode))
        paths[file.fileno()] = path
        if buffering == 0:
            return file
        return (io.BufferedWriter if name == "create" else io.BufferedReader)(file)

    def open_descriptor(path, flags, *rest, real=os.open, **options):
        if not is_watched(path):
            return real(path, flags, *rest, **options)
        name = "create" if flags & os.O_CREAT else "open"
        descriptor = around(Operation(name, os.fspath(path), (flags,)), lambda: real(path, flags))
        paths[descriptor] = os.fspath(path)
        return descriptor

    def close_descriptor(descriptor, real=os.close):
        paths.pop(descriptor, None)
        real(descriptor)

    def wrap(name, real):
        def call(first=".", *rest, **options):
            path = paths.get(first if isinstance(first, int) else getattr(first, "fileno", int)())
            if path is None and not is_watched(first):
                return real(first, *rest, **options)
            operation = Operation(name, path or os.fspath(first), rest)
            return around(operation, lambda: real(first, *rest, **options))

        return call

    with ExitStack() as stack:
        for module, name, replacement in [
            (builtins, "open", open_file),
            (os, "open", open_descriptor),
            (os, "close", close_descriptor),
            (fcntl, "flock", wrap("flock", fcntl.flock)),
            *(
                (os, name, wrap(name, getattr(os, name)))
                for name in _BY_PATH + _BY_DESCRIPTOR
                if hasattr(os, name)
            ),
        ]:
            stack.enter_context(patch.object(module, name, replacement))
        yield


def bytes_read(path, action):
    """Count the bytes that an action reads from the data files under a path."""
    sizes = []

    def around(operation, perform):
        result = perform()
        if operation.name in ("read", "preadv") and operation.path.endswith(".safetensors"):
            sizes.append(result)
        return result

    with intercepted(path, around):
        action()
    return sum(sizes)


def refusing(is_refused, code):
    """Give an `around` for a file system that does not offer some operations."""

    def around(operation, perform):
        if is_refused(operation):
            around.refusals += 1
            raise OSError(code, os.strerror(code))
        return perform()

    around.refusals = 0
    return around
