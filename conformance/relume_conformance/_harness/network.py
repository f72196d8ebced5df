"""A network of a job's own, for a library whose servers cannot be told where to listen.

It is a Linux network namespace that has only loopback. A user namespace around it makes privileges
needless. A process can enter one only while it has a single thread, as it does after a fork.
"""

import ctypes
import os
import socket
import struct
import sys
from pathlib import Path

_NEW_USER = 0x10000000  # CLONE_NEWUSER
_NEW_NETWORK = 0x40000000  # CLONE_NEWNET
_SET_INTERFACE_FLAGS = 0x8914  # SIOCSIFFLAGS
_UP = 1  # IFF_UP


def create() -> int:
    """Move this process into a new network, and give the number with which others enter it."""
    if sys.platform != "linux":
        raise OSError("only Linux has network namespaces")
    import fcntl

    user, group = os.geteuid(), os.getegid()
    _call("unshare", _NEW_USER | _NEW_NETWORK)
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    return os.getpid()


def enter(creator: int) -> None:
    """Move this process into the network that `create` made in another."""
    for name, kind in (("user", _NEW_USER), ("net", _NEW_NETWORK)):
        with open(f"/proc/{creator}/ns/{name}", "rb") as namespace:
            _call("setns", namespace.fileno(), kind)


def _call(name: str, *arguments: int) -> None:
    # The os module has these from Python 3.12 on.
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    if function(*arguments) != 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
