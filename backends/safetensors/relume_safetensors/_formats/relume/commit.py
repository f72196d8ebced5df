"""The commit protocol, as rank 0 runs it. A checkpoint exists exactly when its manifest does."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

import msgspec

from relume import ExistsError
from relume.plugin import Location
from relume_safetensors._formats.relume.files.content import Content
from relume_safetensors._formats.relume.files.placement import Placement
from relume_safetensors._formats.relume.layout import Claim
from relume_safetensors._formats.relume.names import MANIFEST, SEAL_BYTES, is_claim, token_of

_log = logging.getLogger("relume")


class Commit:
    """One save's claim on a folder, from before its first data file until its manifest is in."""

    def __init__(self, folder: Location, token: str, overwrite: bool) -> None:
        self._folder, self._token, self._overwrite = folder, token, overwrite
        self._manifest = folder / MANIFEST
        self._replacing = False
        self._placement: Placement | None = None
        self.seal: bytes | None = None
        """The start of this save's manifest, once there is one."""
        self._found: bytes | None = None
        """The start of the manifest that was there when this save began. Empty if none was."""

    def begin(self) -> None:
        if self._folder.size() is not None:
            raise ExistsError(
                f"{self._folder} is a file, and a checkpoint is a folder; save elsewhere"
            )
        self._replacing = self._manifest.size() is not None
        if self._replacing and self._is_anothers():
            raise ExistsError(f"{self._manifest} belongs to another program; save elsewhere")
        if self._replacing and not self._overwrite:
            raise ExistsError(
                f"{self._folder} already holds a checkpoint; pass overwrite=True to replace it"
            )
        self._found = self._present_seal() if self._replacing else b""
        self._folder.make_folder()

    def claim(self, claim: Claim) -> None:
        """Take the names of the save's `files`, or refuse before any data is written."""
        self._placement = Placement(self._folder, claim, self._is_current)
        self._placement.begin(replacing=self._replacing)

    def commit(self, manifest: bytes, contents: Mapping[str, Content]) -> None:
        assert self._placement
        if self._placement.prepare(contents):
            # Whoever commits first may replace those files, so this save must then lose.
            self._overwrite = False
        self.seal = manifest[:SEAL_BYTES]
        self._clear(self._publish(manifest))

    def _clear(self, leftovers: Callable[[], list[str]]) -> None:
        assert self._placement
        claims: list[str] = []
        # An overtaken save has no staged files after this, and so cannot put one over ours.
        with self._only_debris():
            names = leftovers()
            claims = [name for name in names if is_claim(name)]
            self._folder.remove_files([name for name in names if not is_claim(name)])
        if self._placement.finish(meets_claims=bool(claims)):
            with self._only_debris():
                self._folder.remove_files(claims)

    @contextmanager
    def _only_debris(self) -> Iterator[None]:
        """What cannot be removed after the commit is left for the next save."""
        try:
            yield
        except OSError as error:
            _log.warning("could not clear old files from %s: %s", self._folder, error)

    def abandon(self) -> None:
        """Remove this save's files, unless it turns out to have been committed."""
        with suppress(OSError):
            is_withdrawn = self._withdraw()
            if self._placement and self._is_current():
                self._placement.finish()
            elif is_withdrawn:
                if self._placement:
                    self._placement.undo()
                names = self._folder.listing()
                self._folder.remove_files([name for name in names if token_of(name) == self._token])

    def lost(self) -> bool:
        """Say whether another save has been committed here since this one began."""
        with suppress(OSError):
            return self._found is not None and self._present_seal() not in (self._found, self.seal)
        return False

    def close(self) -> None:
        pass

    def _publish(self, manifest: bytes) -> Callable[[], list[str]]:
        """Put the manifest in place, and give a way to list the files that nothing can need."""
        raise NotImplementedError

    def _withdraw(self) -> bool:
        """Say whether it is certain that this save will not be committed from now on."""
        raise NotImplementedError

    def _is_anothers(self) -> bool:
        if b'"checksum"' in self._manifest.head or any(map(token_of, self._folder.listing())):
            return False
        # What is not even JSON is taken for a damaged manifest of ours.
        with suppress(msgspec.DecodeError):
            text = bytes(msgspec.json.decode(self._manifest.read(), type=msgspec.Raw))
            return b'"tree"' not in text
        return False

    def _present_seal(self) -> bytes:
        return b"" if self._manifest.size() is None else self._manifest.read(0, SEAL_BYTES)

    def _is_current(self) -> bool:
        return self.seal is not None and self._present_seal() == self.seal

    def _others(self) -> list[str]:
        """Give the names of the files that other saves have made here."""
        return [
            name for name in self._folder.listing() if token_of(name) not in (None, self._token)
        ]
