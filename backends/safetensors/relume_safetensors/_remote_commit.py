"""Committing in an object store."""

from collections.abc import Callable
from contextlib import suppress

from relume import Error, ExistsError
from relume.plugin import decode_manifest
from relume_safetensors._commit import Commit
from relume_safetensors._layout import Storage
from relume_safetensors._names import token_of


class RemoteCommit(Commit):
    """The manifest is one upload, which is conditional unless there was one to replace."""

    _lost = False

    def _publish(self, manifest: bytes) -> Callable[[], list[str]]:
        # Of the saves that began in an empty place only one can win, so the rest are debris.
        old = self._named_files() if self._replacing else self._others()
        mode = "overwrite" if self._replacing else "create"
        try:
            self._manifest.fs.pipe_file(self._manifest.path, manifest, mode=mode)
        except FileExistsError as error:
            # A retried upload may have run into its own first attempt.
            if not self._is_current():
                self._lost = True
                raise ExistsError(f"another save to {self._folder} finished first") from error
        return lambda: old

    def _named_files(self) -> list[str]:
        with suppress(Error, FileNotFoundError):
            storage = decode_manifest(self._manifest.read(), self._manifest, Storage)[1]
            return [file.name for file in storage.files if token_of(file.name)]
        return []

    def _withdraw(self) -> bool:
        # An upload that failed on our side may still arrive.
        return self._seal is None or self._lost
