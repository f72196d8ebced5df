"""Committing in an object store."""

from collections.abc import Callable
from functools import partial

from relume import Error, ExistsError
from relume.plugin import decode_manifest
from relume_safetensors._formats.relume.commit import Commit
from relume_safetensors._formats.relume.layout import Storage
from relume_safetensors._formats.relume.names import claim_name, token_of


class RemoteCommit(Commit):
    """The manifest is one upload, which is conditional unless there was one to replace."""

    _may_arrive = False

    def begin(self) -> None:
        super().begin()
        self._found_at_start = self._others() if self._replacing else []

    def _publish(self, manifest: bytes) -> Callable[[], list[str]]:
        # Of the saves that began in an empty place only one can win, so the rest are debris.
        old = self._replaced_files() if self._replacing else self._others()
        check = partial(self._require_data, manifest)
        self._may_arrive = True
        try:
            self._manifest.put(manifest, overwrite=self._replacing, before_retry=check)
        except OSError as error:
            # The upload may have landed with its reply lost, and a retry then ran into it.
            if self._is_current():
                return lambda: old
            if not isinstance(error, FileExistsError):
                raise
            self._may_arrive = False
            raise ExistsError(f"another save to {self._folder} finished first") from error
        return lambda: old

    def _require_data(self, manifest: bytes) -> None:
        """While the store failed, the manifest may have landed and been replaced or pruned."""
        files = decode_manifest(manifest, self._manifest, Storage)[1].files
        if gone := {file.name for file in files} - set(self._folder.listing()):
            raise FileNotFoundError(
                f"{self._folder / min(gone)} was removed while the commit was being retried"
            )

    def _replaced_files(self) -> list[str]:
        """Give only what the present manifest names: another overwrite may be under way."""
        try:
            storage = decode_manifest(self._manifest.read(), self._manifest, Storage)[1]
        except FileNotFoundError:
            return []
        except Error:
            return self._found_at_start
        names = [file.name for file in storage.files if token_of(file.name)]
        if claim := storage.attached:
            left = [name for name in self._found_at_start if token_of(name) == claim.token]
            names = sorted({*names, *left, claim_name(claim.token)})
        return names

    def _withdraw(self) -> bool:
        return not self._may_arrive
