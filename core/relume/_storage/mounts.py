"""Seeing on a shared mount what other machines have done to it.

A client of NFS remembers for up to a minute that a name is absent, which file it leads to, and how
long that is. Many FUSE mounts do the same. Ranks cannot wait that out, so each look asks afresh.
"""

import os
import re
import sys
from contextlib import suppress

_LINKS_FOLLOWED = 8
_REMOVED_WHILE_OPEN = re.compile(r"\.nfs[0-9a-f]{24}|\.fuse_hidden[0-9a-f]{16}")


def is_removed(name: str) -> bool:
    """Say whether this is the name under which a mount keeps a removed file until it is closed."""
    return _REMOVED_WHILE_OPEN.fullmatch(name) is not None


def refresh(path: str, links_left: int = _LINKS_FOLLOWED) -> None:
    """Have the kernel drop what it wrongly remembers of a path. Nothing changes on the disk."""
    folder = os.path.dirname(path)
    if sys.platform != "linux" or folder == path:
        return
    if not os.path.lexists(path):
        # It may be the folder that is remembered as absent, or as one that has been moved away.
        refresh(folder, links_left)
    with suppress(OSError):
        if _may_be_shared(folder):
            _ask_again(folder, path)
    if links_left and os.path.islink(path):
        with suppress(OSError):
            refresh(os.path.join(folder, os.readlink(path)), links_left - 1)


def _may_be_shared(folder: str) -> bool:
    """A file system with no disk of its own on this machine has the major device number 0."""
    return os.major(os.lstat(os.path.join(folder, os.curdir)).st_dev) == 0


def _ask_again(folder: str, path: str) -> None:
    # FUSE looks a name up afresh if it is about to be created. This link is never made, since
    # Linux refuses any to a folder, but the refusal comes after the look.
    with suppress(OSError):
        os.link("/", path)
    # NFS asks whether a folder has changed whenever it is opened, and if so forgets its names.
    os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
