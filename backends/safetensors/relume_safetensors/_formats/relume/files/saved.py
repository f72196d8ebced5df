"""Reading and verifying the files of an open checkpoint."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

import msgspec

from relume import CorruptError
from relume.plugin import Location
from relume_safetensors._formats.relume.files.claims import read_claims, standing
from relume_safetensors._formats.relume.files.content import describe, holds, staged_places
from relume_safetensors._formats.relume.layout import Attachment, Claim
from relume_safetensors._formats.relume.names import claim_name

_log = logging.getLogger("relume")


class SavedFiles(Mapping[str, bytes]):
    """The files of one manifest, by name. `require_current` raises if that has been replaced."""

    def __init__(
        self, folder: Location, claim: Claim | None, require_current: Callable[[], None]
    ) -> None:
        self._folder, self._claim, self._require_current = folder, claim, require_current
        self._staged = staged_places(folder, claim) if claim else {}
        self._files = {file.name: file for file in self._staged}

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> bytes:
        file = self._files[name]
        own, staged = self._folder / name, self._staged[file]
        # The file may move from its staged name to its own between the first two looks.
        for place in (own, staged, own):
            with suppress(FileNotFoundError):
                if place.size() == file.size and describe(name, data := place.read()) == file:
                    if place is staged:
                        _log.warning("%s", self._problem_with(file))
                    return data
        self._require_current()
        raise CorruptError(self._problem_with(file))

    def damage(self) -> list[str]:
        """Describe all that would mislead a program that reads the folder by name."""
        folder = self._folder
        wrong = [file for file in self._staged if not holds(folder / file.name, file)]
        found = [self._problem_with(file) for file in wrong]
        for name in sorted(standing(folder, read_claims(folder, folder.listing()), self._files)):
            found.append(f"{folder / name} is left from another save; delete it")
        if self._claim:
            place = folder / claim_name(self._claim.token)
            if not holds(place, describe(place.name, msgspec.json.encode(self._claim))):
                found.append(f"{place} is missing or damaged; use another copy")
        if found:
            self._require_current()
        return found

    def _problem_with(self, file: Attachment) -> str:
        place, staged = self._folder / file.name, self._staged[file]
        if holds(staged, file):
            return (
                f"{place} is not in place, because its save was cut short just after the commit; "
                f"nothing is lost, so move {staged.name} to that name"
            )
        if place.size() is None:
            return f"{place} is missing; use another copy"
        return f"{place} is damaged or was edited: it does not match its checksum; use another copy"
