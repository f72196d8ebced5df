"""Committing on a local disk or NFS."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from relume import ExistsError
from relume_safetensors._formats.relume.commit import Commit
from relume_safetensors._formats.relume.names import pending_name, token_of


class DiskCommit(Commit):
    """The manifest is moved into place from a pending file, which exists from the start.

    A save whose pending file is gone can never commit. So removing that file first makes it safe
    to remove the rest, even where locks do not work. A lock only spares a writer that is alive.
    """

    _pending: BinaryIO | None = None

    def begin(self) -> None:
        super().begin()
        self._pending = open((self._folder / pending_name(self._token)).path, "xb", buffering=0)
        _lock(self._pending)

    def _publish(self, manifest: bytes) -> Callable[[], list[str]]:
        assert self._pending
        rest = memoryview(manifest)
        while rest:
            rest = rest[self._pending.write(rest) :]
        os.fsync(self._pending.fileno())
        # The data files' names must be durable before a manifest that needs them can be.
        self._folder.sync()
        if sys.platform == "win32":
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
        revoked = self._pending and not os.path.exists(self._pending.name) and self._seal is None
        return super().lost() or bool(revoked and self._manifest.size())

    def _withdraw(self) -> bool:
        self.close()
        (self._folder / pending_name(self._token)).remove()
        return True

    def close(self) -> None:
        if self._pending:
            self._pending.close()


def _lock(file: BinaryIO) -> bool:
    """Lock a file until it is closed. The answer is no only if someone else holds the lock."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
    return True
