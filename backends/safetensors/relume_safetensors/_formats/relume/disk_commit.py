"""Committing on a disk or a mount."""

import os
import secrets
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from relume import ExistsError
from relume.plugin import Location
from relume_safetensors._formats.relume.commit import Commit
from relume_safetensors._formats.relume.file_system import Kind, kind_of
from relume_safetensors._formats.relume.names import pending_name, token_of
from relume_safetensors._formats.relume.visibility import write_pending


class DiskCommit(Commit):
    """The manifest is moved into place from a pending file, which exists from the start.

    A save whose pending file is gone can never commit. So removing that file first makes it safe
    to remove the rest, even where locks do not work. A lock only spares a writer that is alive.
    """

    _pending: BinaryIO | None = None
    _kind: Kind = "disk"

    def begin(self) -> None:
        super().begin()
        pending, self._kind = self._folder / pending_name(self._token), kind_of(self._folder.path)
        if self._kind == "fuse":
            self._rehearse(pending)
        self._pending = open(pending.path, "rb" if self._kind == "fuse" else "xb", buffering=0)
        _lock(self._pending)

    def _rehearse(self, pending: Location) -> None:
        """Make the pending file as a commit makes the manifest, in case this is a mounted bucket.

        Such a mount shows other machines only closed files. One that cannot rename refuses here,
        before any data is written.
        """
        draft = self._folder / pending_name(secrets.token_hex(8))
        try:
            write_pending(draft)
            pending.publish(draft.path, overwrite=True)
        except BaseException:
            with suppress(OSError):
                draft.remove()
            raise

    def _publish(self, manifest: bytes) -> Callable[[], list[str]]:
        assert self._pending
        if self._kind == "fuse":
            self.close()
            self._pending = open(self._pending.name, "wb", buffering=0, opener=_open_existing)
        rest = memoryview(manifest)
        while rest:
            rest = rest[self._pending.write(rest) :]
        os.fsync(self._pending.fileno())
        # The data files' names must be durable before a manifest that needs them can be.
        self._folder.sync()
        # Only a disk moves an open file cleanly. NFS would keep it under a hidden name, and a
        # bucket has it only once it is closed.
        if sys.platform == "win32" or self._kind != "disk":
            self.close()
        try:
            self._manifest.publish(self._pending.name, overwrite=self._overwrite)
        except FileNotFoundError as error:
            raise ExistsError(
                f"another save to {self._folder} finished first; save again"
            ) from error
        self._folder.parent.sync()
        return self._dead_files

    def _dead_files(self) -> list[str]:
        names = self._others()
        dead = {token for token in set(map(token_of, names)) if token and self._revoke(token)}
        # This comes last: a save that committed just before it was revoked owns the folder now.
        return [name for name in names if token_of(name) in dead] if self._is_current() else []

    def _revoke(self, token: str) -> bool:
        pending = self._folder / pending_name(token)
        with suppress(FileNotFoundError), open(pending.path, "r+b") as file:
            if not _lock(file):
                return False
        pending.remove()
        return True

    def lost(self) -> bool:
        with suppress(OSError):
            is_waiting = self._pending is not None and self.seal is None
            is_revoked = is_waiting and (self._folder / pending_name(self._token)).size() is None
            if is_revoked and self._manifest.size():
                return True
        return super().lost()

    def _withdraw(self) -> bool:
        # A mount may report only now that the file is gone, which is what this is for.
        with suppress(OSError):
            self.close()
        (self._folder / pending_name(self._token)).remove()
        return True

    def close(self) -> None:
        if self._pending:
            self._pending.close()


def _open_existing(path: str, flags: int) -> int:
    """A pending file that another save has removed must stay so."""
    return os.open(path, flags & ~os.O_CREAT)


def _lock(file: BinaryIO) -> bool:
    """Lock a file until it is closed. The answer is no only if someone else holds the lock."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
    return True
