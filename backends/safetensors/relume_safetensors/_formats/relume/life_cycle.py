"""Whether a checkpoint is there, and the order in which its files go."""

from relume.plugin import Location
from relume_safetensors._formats.relume.files.claims import (
    committed_names,
    read_claims,
    remove_attached,
    standing,
)
from relume_safetensors._formats.relume.names import (
    MANIFEST,
    is_claim,
    is_pending,
    is_sealed,
    token_of,
)


class RelumeLifeCycle:
    """The format's `LifeCycle`. A checkpoint exists exactly when its manifest does."""

    def is_committed(self, location: Location) -> bool:
        return (location / MANIFEST).size() is not None

    def remove(self, location: Location) -> bool:
        manifest, files = location / MANIFEST, _files_of_saves(location)
        if not files and not is_sealed(manifest.head):
            return False
        owned = committed_names(location) if any(map(is_claim, files)) else []
        manifest.remove()
        if not location.fs:
            # After a loss of power, no manifest may be back without its data.
            location.sync()
        self._clear(location, files, owned)
        return True

    def clear_debris(self, location: Location) -> None:
        self._clear(location, _files_of_saves(location), owned=[])

    def _clear(self, location: Location, files: list[str], owned: list[str]) -> None:
        # A save cannot commit once its pending file is gone, and may have done so until then.
        for name in filter(is_pending, files):
            (location / name).remove()
        if self.is_committed(location):
            return
        # A claim is the proof of whose its files are, so it goes after them.
        claimed = read_claims(location, files)
        remove_attached(location, {*owned, *standing(location, claimed, owned)}, claimed)
        location.remove_files(files)
        location.remove_if_empty()


def _files_of_saves(location: Location) -> list[str]:
    return [name for name in location.listing() if token_of(name)]
