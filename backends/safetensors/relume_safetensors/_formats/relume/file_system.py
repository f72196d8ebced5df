"""Asks Linux what kind of file system a path is on, and what that offers."""

import ctypes
import errno
import os
import sys
from typing import Literal

Kind = Literal["fuse", "network", "disk"]
"""A FUSE mount may be a bucket. A network one is NFS or SMB. Any other is used as a disk is."""

NOT_OFFERED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)

_KINDS: dict[int, Kind] = {
    0x65735546: "fuse",
    0x6969: "network",
    0xFF534D42: "network",
    0xFE534D42: "network",
}
_STATFS_WORDS = 32
"""More than a `struct statfs` has. Its first word is the file system's type."""
_libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None


def kind_of(path: str) -> Kind:
    """Give the kind of an absolute path, or of the nearest folder above it that exists."""
    if _libc is None:
        return "disk"
    found = (ctypes.c_ulong * _STATFS_WORDS)()
    while _libc.statfs(os.fsencode(path), found) != 0 and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return _KINDS.get(found[0], "disk")


def can_reserve(descriptor: int) -> bool:
    """Say whether space can be reserved in a new file, by reserving its first byte.

    Where it cannot, glibc's `posix_fallocate` does not fail: it writes a byte to every block.
    """
    if not hasattr(os, "posix_fallocate"):
        return False
    if _libc is None:
        return True
    failed = _libc.fallocate(descriptor, 0, ctypes.c_long(0), ctypes.c_long(1))
    return not failed or ctypes.get_errno() not in NOT_OFFERED
