"""The folders of `torch.distributed.checkpoint`. One that relume writes has a manifest in it."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from relume import CorruptError, NotFoundError, UnsupportedError
from relume.foreign import (
    ChunkedArray,
    SpanReader,
    file_in,
    parsing,
    staged_together,
    warn_of_losses,
)
from relume.plugin import (
    Array,
    Box,
    Leaf,
    Location,
    Reader,
    Record,
    Request,
    Team,
    decode_manifest,
    encode_manifest,
    foreign_record,
)
from relume_torch._formats.dcp.folder import DcpFolder, file_checksum
from relume_torch._formats.specs import DCP_MARK, DCP_METADATA, MANIFEST


class UnfinishedError(NotFoundError, CorruptError):
    """Data files with no metadata: a save that never finished, or a checkpoint that lost it."""


class _Storage(msgspec.Struct):
    """This format's part of the manifest."""

    save_id: str
    names: dict[str, str]
    """What DCP calls each stored leaf."""
    files: dict[str, str]
    """The checksum of each other file."""


class DcpFormat:
    """Reads any DCP folder without torch, and writes one from any number of ranks."""

    def open(self, location: Location, *, trust: bool) -> Reader:
        if (location / DCP_METADATA).size() is None:
            if f"__0{DCP_METADATA}" in location.names:
                raise UnsupportedError(
                    f"{location} was saved with use_collectives=False, so no file describes the "
                    "whole of it; load it with DCP, and save it again"
                )
            raise UnfinishedError(
                f"{location} has no {DCP_METADATA}: its save never finished, or a copy left that "
                "hidden file behind"
            )
        folder = DcpFolder(location)
        if _is_own(location, folder):
            return _OwnReader(location, folder)
        with parsing(location):
            reader = SpanReader(foreign_record(folder.tree(trust=trust)), folder)
        reader.checksummed = folder.has_checksums
        return reader

    def write(self, location: Location, record: Record, *, overwrite: bool, team: Team) -> None:
        from relume_torch._formats.dcp.items import Items
        from relume_torch._formats.dcp.writer import Share, write_metadata, write_share

        items = Items(record)
        warn_of_losses(record, "DCP", items.losses())
        with staged_together(location, team) as folder:
            own = write_share(folder, record, items, team.rank)
            gathered = team.gather("written", [msgspec.msgpack.encode(own)])
            if team.rank != 0:
                return
            shares = [msgspec.msgpack.decode(text, type=Share) for (text,) in gathered]
            save_id = write_metadata(folder, items, shares)
            files = {share.file: share.checksum for share in shares if share.parts}
            files[DCP_METADATA] = file_checksum(Location(folder / DCP_METADATA))
            # In a job no rank has a whole array to take a checksum of. Each chunk has a CRC.
            storage = _Storage(save_id, items.names, files)
            manifest = encode_manifest(record, storage, checksums=team.size == 1)
            (folder / MANIFEST).write_bytes(manifest)


def _is_own(location: Location, folder: DcpFolder) -> bool:
    """Say whether relume wrote the metadata.

    A manifest alone does not show that: DCP may have saved over relume's checkpoint, and left the
    manifest there. It counts only if it has the ID of the save that wrote the metadata.
    """
    about = folder.metadata.storage_meta or {}
    if about.get("modules") == [DCP_MARK]:
        return True
    if MANIFEST not in location.names:
        return False
    quoted_id = ascii(about.get("save_id"))
    return quoted_id[1:-1].encode() in (location / MANIFEST).read()


class _OwnReader(Reader):
    """Reads a folder that relume wrote, by its manifest. It owns the folder until `close`."""

    def __init__(self, location: Location, folder: DcpFolder) -> None:
        self._location, self._folder = location, folder
        manifest = file_in(location, MANIFEST, folder.where)
        record, self._storage = decode_manifest(manifest.read(), manifest, _Storage)
        super().__init__(record, lambda leaf: self._arrays[leaf], location)
        if damage := self._damage_to(DCP_METADATA):
            raise CorruptError(damage)
        with parsing(manifest):
            self._arrays = {
                leaf: _OwnArray(leaf, folder.tensor(self._storage.names[leaf.name]))
                for leaf in record.stored
            }

    def _damage_to(self, name: str) -> str | None:
        file = file_in(self._location, name, self._location / MANIFEST)
        if file_checksum(file) == self._storage.files.get(name):
            return None
        return f"{file} is damaged: it is not what was saved; use another copy"

    def read(self, requests: Sequence[Request]) -> None:
        for leaf, box, out in requests:
            # What a job wrote has only the CRC of each chunk, so a rank reads just its own.
            if leaf.checksum is None:
                self._arrays[leaf].fill(box, out)
            else:
                super().read([(leaf, box, out)])

    def verify(self, leaves: Sequence[Leaf]) -> list[str]:
        damage = super().verify(leaves)
        if len(leaves) == len(self._arrays):
            # DCP's own copies of the plain values are in no leaf.
            damage += filter(None, map(self._damage_to, self._storage.files))
        return damage

    def close(self) -> None:
        super().close()
        self._folder.close()


class _OwnArray(Array):
    """A leaf in its tensor. A dtype that torch lacks is stored as bytes, on one more axis."""

    def __init__(self, leaf: Leaf, tensor: ChunkedArray) -> None:
        nbytes = Box.whole(tensor.shape).size * tensor.dtype.itemsize
        if (leaf.shape, leaf.nbytes) != (tensor.shape[: len(leaf.shape)], nbytes):
            raise ValueError(f"{leaf.name} is not what was saved")
        super().__init__(leaf.shape, leaf.dtype)
        self._name, self._tensor = leaf.name, tensor

    def get(self, box: Box) -> NDArray[Any]:
        self.fill(box, out := np.empty(box.shape, self.dtype))
        return out

    def fill(self, box: Box, out: NDArray[Any]) -> None:
        if len(self._tensor.shape) > len(self.shape):
            out = out[..., None].view(np.uint8)
            box = Box((*box.offset, 0), out.shape)
        try:
            self._tensor.fill(box, out)
        except (CorruptError, UnsupportedError) as error:
            raise CorruptError(f"{self._name}: {error}") from error
