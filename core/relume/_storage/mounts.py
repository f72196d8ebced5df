"""Seeing on a shared mount what other machines have done to it.

A client of NFS remembers for up to a minute that a name is absent, which file it leads to, and how
long that is. Many FUSE mounts do the same. Ranks cannot wait that out, so each look asks afresh.
"""

import ctypes
import errno
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from relume._data.errors import UnsupportedError

_LINKS_FOLLOWED = 8
_REFUSED_BY_BUCKETS = (errno.ESPIPE, errno.EPERM, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)
_REMOVED_WHILE_OPEN = re.compile(r"\.nfs[0-9a-f]{24}|\.fuse_hidden[0-9a-f]{16}")
_CURRENT_FOLDER, _FORCE_SYNC, _BASIC_STATS = -100, 0x2000, 0x7FF
_STATX_BYTES = 256
_statx = getattr(ctypes.CDLL(None), "statx", None) if sys.platform == "linux" else None


def is_removed(name: str) -> bool:
    """Say whether this is the name under which a mount keeps a removed file until it is closed."""
    return _REMOVED_WHILE_OPEN.fullmatch(name) is not None


@contextmanager
def explaining_buckets(path: str) -> Iterator[None]:
    """Name the remedy if a format needs more of a file than a mounted bucket offers."""
    try:
        yield
    except OSError as error:
        if error.errno not in _REFUSED_BY_BUCKETS or not _may_be_shared(os.path.dirname(path)):
            raise
        raise UnsupportedError(
            f"the file system of {path} refuses the way that this format writes "
            f"({error.strerror}); if it is a mounted bucket, save in the default format, to its "
            "s3:// or gs:// URL"
        ) from error


def refresh(path: str, links_left: int = _LINKS_FOLLOWED) -> None:
    """Have the kernel drop what it wrongly remembers of a path. Nothing changes on the disk."""
    folder = os.path.dirname(path)
    if folder == path:
        return
    if not os.path.lexists(path):
        # It may be the folder that is remembered as absent, or as one that has been moved away.
        refresh(folder, links_left)
    if _may_be_shared(folder):
        _ask_again(folder, path)
    if links_left and os.path.islink(path):
        with suppress(OSError):
            refresh(os.path.join(folder, os.readlink(path)), links_left - 1)


def _may_be_shared(folder: str) -> bool:
    """A file system with no disk of its own on this machine has the major device number 0."""
    try:
        return (
            sys.platform == "linux"
            and os.major(os.lstat(os.path.join(folder, os.curdir)).st_dev) == 0
        )
    except (OSError, ValueError):
        return False


def _ask_again(folder: str, path: str) -> None:
    # FUSE looks a name up afresh if it is about to be created. This link is never made, since
    # Linux refuses any to a folder, but the refusal comes after the look.
    with suppress(OSError):
        os.link("/", path)
    # NFS forgets the names in a folder once it sees that the folder has changed.
    _fetch_attributes(folder)
    _fetch_attributes(path)


def _fetch_attributes(path: str) -> None:
    if _statx:
        found = ctypes.create_string_buffer(_STATX_BYTES)
        _statx(_CURRENT_FOLDER, os.fsencode(path), _FORCE_SYNC, _BASIC_STATS, found)
