"""Gives a save's files their own names, as rank 0 does around the commit.

In a new checkpoint they take their names before the manifest appears, so it is whole at once. Over
an old one they wait under staged names until the new manifest is in, so the old one is whole until
then. Either way, a sound copy of each file that the manifest lists is always in the folder.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress

import msgspec

from relume import ExistsError
from relume.plugin import Location
from relume_safetensors._formats.relume.files.claims import (
    committed_names,
    read_claims,
    remove_attached,
    standing,
)
from relume_safetensors._formats.relume.files.content import (
    Content,
    describe,
    staged_places,
    write,
)
from relume_safetensors._formats.relume.layout import Attachment, Claim
from relume_safetensors._formats.relume.names import claim_name, is_claim, parents_of


class Placement:
    """The files of one save, which may be none, and those of earlier saves that they supersede."""

    def __init__(self, folder: Location, claim: Claim, is_current: Callable[[], bool]) -> None:
        self._folder, self._claim, self._is_current = folder, claim, is_current
        self._claim_name = claim_name(claim.token)
        self._waiting = staged_places(folder, claim)
        """The files that do not have their own names yet."""
        self._early: list[Attachment] = []
        """Those that are to take their names before the commit."""
        self._replaced: list[str] = []
        """The files of the checkpoint that was here."""
        self._meets_claims = False

    def begin(self, *, replacing: bool) -> None:
        """Refuse if anyone else's file is in the way, and then claim the names."""
        listing = self._folder.listing()
        self._meets_claims = any(map(is_claim, listing))
        if replacing and (self._meets_claims or self._claim.files):
            self._replaced = committed_names(self._folder)
        if not self._claim.files:
            return
        obstacles = {file: self._in_the_way(file.name, listing) for file in self._claim.files}
        unproved = {name for names in obstacles.values() for name in names} - {*self._replaced}
        if unproved:
            unproved -= standing(self._folder, read_claims(self._folder, listing), self._replaced)
        if unproved:
            raise ExistsError(
                f"{self._folder / min(unproved)} is in the way of the files to save, and is no "
                "part of a checkpoint; move it out of the folder, or save elsewhere"
            )
        if not replacing:
            self._early = [file for file, names in obstacles.items() if not names]
        text = msgspec.json.encode(self._claim)
        write(self._folder / self._claim_name, describe(self._claim_name, text), text)
        if not self._folder.fs:
            self._folder.sync()

    def prepare(self, contents: Mapping[str, Content]) -> bool:
        """Write rank 0's files. Say whether any file has taken its name ahead of the commit."""
        early = set(self._early)
        for file, staged in list(self._waiting.items()):
            content = contents.get(file.name)
            if content is None and staged.size() != file.size:
                raise FileNotFoundError(f"{staged}, which another rank wrote, is not there")
            if content is not None and self._folder.fs and file in early:
                self._upload_early(file, content)
                continue
            if content is not None:
                write(staged, file, content)
            if file in early:
                # If a rival has taken the name by now, the file waits until after the commit.
                with suppress(ExistsError):
                    self._move(file, overwrite=False)
        return len(self._waiting) < len(self._claim.files)

    def finish(self, *, meets_claims: bool = False) -> bool:
        """After the commit: remove the superseded files, and put the waiting ones in place.

        It gives False if a later save has overtaken this one, and the work is left to that.
        """
        if not (self._waiting or self._meets_claims or meets_claims):
            return True
        folder, kept = self._folder, set(self._claim.names)
        others = [name for name in folder.listing() if name != self._claim_name]
        claimed = read_claims(folder, others)
        superseded = {*self._replaced} - kept
        superseded |= standing(folder, claimed, kept | superseded)
        # This comes after the look: a file that stood there by then is not a later save's.
        if not self._is_current():
            return False
        remove_attached(folder, superseded, claimed)
        for file in list(self._waiting):
            try:
                self._move(file, overwrite=True)
            except FileNotFoundError:
                if not self._is_current():
                    return False
                # A rival that gave up may have removed the sub-folder while it was empty.
                self._move(file, overwrite=True)
        return True

    def undo(self) -> None:
        """Take back the files of a save that will not be committed."""
        if self._early:
            ours = standing(self._folder, self._early, committed_names(self._folder))
            remove_attached(self._folder, ours, self._early)

    def _upload_early(self, file: Attachment, content: Content) -> None:
        """An upload is atomic, so a file whose name is free needs no staged copy."""
        try:
            write(self._folder / file.name, file, content, overwrite=False)
            del self._waiting[file]
        except ExistsError:
            write(self._waiting[file], file, content)

    def _move(self, file: Attachment, *, overwrite: bool) -> None:
        staged, place = self._waiting[file], self._folder / file.name
        if place.fs:
            write(place, file, staged, overwrite=overwrite)
            staged.remove()
        else:
            place.parent.make_folder()
            if os.path.isdir(place.path):
                os.rmdir(place.path)
            place.publish(staged.path, overwrite=overwrite)
        del self._waiting[file]

    def _in_the_way(self, name: str, listing: list[str]) -> list[str]:
        """Give what is at a name or under it, or else is where one of its folders must be."""
        if self._folder.fs and name.partition("/")[0] not in listing:
            return []
        for parent in parents_of(name):
            if self._is_taken(parent):
                return [parent]
        return self._files_at(name)

    def _files_at(self, name: str) -> list[str]:
        if self._is_taken(name):
            return [name]
        inside = (self._folder / name).listing()
        return [found for entry in inside for found in self._files_at(f"{name}/{entry}")]

    def _is_taken(self, name: str) -> bool:
        place = self._folder / name
        return place.size() is not None or (not place.fs and os.path.islink(place.path))
