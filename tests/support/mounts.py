"""Machines that each mount one folder at the same path, with caches of their own.

A machine is a mount. A thread moves to it by taking a mount namespace of its own, which the threads
and processes that it starts inherit.
"""

import ctypes
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from thread_ranks import PATIENCE, Job

EXPORT = Path("/run/export")
"""What the NFS server of nfs_guest.sh offers."""
_NEW_MOUNTS = 0x20000  # CLONE_NEWNS
_BIND = 0x1000  # MS_BIND
_ALL_PRIVATE = 0x4000 | 0x40000  # MS_REC | MS_PRIVATE
_DETACH = 2  # MNT_DETACH


def _call(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _take_own_mounts():
    _call("unshare", _NEW_MOUNTS)
    _call("mount", None, b"/", None, _ALL_PRIVATE, None)


def _in_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def _fuse_program(name):
    try:
        os.close(os.open("/dev/fuse", os.O_RDWR))
    except OSError as error:
        pytest.skip(f"needs FUSE: {error}")
    found = os.environ.get(f"RELUME_TEST_{name.upper()}") or shutil.which(name)
    if not found:
        pytest.skip(f"{name} is not installed")
    return found


def bindfs(server, point):
    """Like an NFS client that never forgets a name, its absence, or a file's size."""
    caches = "negative_timeout=3600,entry_timeout=3600,attr_timeout=3600"
    return [_fuse_program("bindfs"), "-f", "-o", caches, server, point]


def nfs(server, point):
    """The real client, which is told to remember for as long as it can."""
    options = "vers=4.1,addr=127.0.0.1,clientaddr=127.0.0.1,nosharecache,actimeo=3600"
    source = f"127.0.0.1:/{server.relative_to(EXPORT)}"
    return ["mount", "--internal-only", "-t", "nfs", "-o", options, source, point]


def rclone(server, point):
    """A bucket mount in its default mode: writes in order, no links, and listings that stay."""
    return [_fuse_program("rclone"), "mount", "--config", os.devnull, server, point]


@dataclass(frozen=True)
class Cluster:
    """`path` is where every machine has the folder `server`. Elsewhere it is empty."""

    server: Path
    path: Path
    points: list

    def enter(self, machine):
        """Move this thread to a machine, for good."""
        _take_own_mounts()
        _call("mount", bytes(self.points[machine]), bytes(self.path), None, _BIND, None)

    def on(self, machine, work):
        return _in_thread(lambda: (self.enter(machine), work())[1])

    def run(self, work, machines=None):
        """Call `work(rank, group)` with each rank on a machine, and give the results."""
        return self._on_ranks(Job.run, work, machines)

    def errors(self, work, machines=None):
        return self._on_ranks(Job.errors, work, machines)

    def _on_ranks(self, method, work, machines):
        machines = machines or range(len(self.points))

        def rank_work(rank, group):
            self.enter(machines[rank])
            return work(rank, group)

        return method(Job(len(machines)), rank_work)


@contextmanager
def cluster(folder, client, size):
    """Mount a new folder `size` times. `client(server, point)` gives the command that does so."""
    server, path = folder / "server", folder / "shared"
    points = [folder / f"machine-{machine}" for machine in range(size)]
    for each in (server, path, *points):
        each.mkdir()
    made = Cluster(server, path, points)
    try:
        _in_thread(lambda: made.enter(0))
    except (OSError, AttributeError) as error:
        pytest.skip(f"needs Linux and the right to mount: {error}")
    with ExitStack() as stack:
        for point in points:
            stack.enter_context(_mounted(client(server, point), point))
        yield made


@contextmanager
def _mounted(command, point):
    log = point.with_suffix(".log")
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as daemon:
        try:
            deadline = time.monotonic() + PATIENCE
            while not os.path.ismount(point):
                if daemon.poll() or time.monotonic() > deadline:
                    pytest.skip(f"{command[0]} does not mount here: {log.read_text()[-500:]}")
                time.sleep(0.01)
            try:
                yield
            finally:
                _call("umount2", bytes(point), _DETACH)
        finally:
            daemon.kill()


def look_for(cluster, *paths):
    """Have every machine look, so that it remembers what it found."""
    for machine in range(len(cluster.points)):
        cluster.on(machine, lambda: [os.path.exists(path) for path in paths])


def numbered_state(number):
    """Two ranks write an array each, and the manifest's length depends on the number."""
    return {"a": np.full(40_000, number), "b": np.full(40_000, -number), "text": "x" * number}
