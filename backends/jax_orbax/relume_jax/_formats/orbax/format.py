"""Orbax folders. One that relume wrote has a manifest beside Orbax's own files."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from relume import CorruptError
from relume.foreign import staged_together
from relume.plugin import (
    Box,
    Leaf,
    Location,
    Reader,
    Record,
    Request,
    Team,
    decode_manifest,
    encode_manifest,
)
from relume_jax._formats.orbax.chunks import StoredArray
from relume_jax._formats.orbax.foreign import open_foreign
from relume_jax._formats.orbax.writer import FolderWriter, file_checksum
from relume_jax._formats.orbax.zarr import Store
from relume_jax._formats.specs import MANIFEST

_DATA_FILE = re.compile(r"(.*/)?d/[0-9a-f]+")
"""The large files of TensorStore, which hold the values of arrays."""


class _Storage(msgspec.Struct):
    """What the manifest says of the Orbax files beside it."""

    arrays: dict[str, str]
    """Orbax's name for each stored leaf."""
    files: dict[str, tuple[int, str]]
    """The size and checksum of each of Orbax's files."""


class OrbaxFormat:
    """Writes folders that Orbax can restore, and reads both those and Orbax's own."""

    def open(self, location: Location, *, trust: bool) -> Reader:
        if MANIFEST not in location.names:
            return open_foreign(location)
        manifest = location / MANIFEST
        record, storage = decode_manifest(manifest.read(), manifest, _Storage)
        return _Reader(location, record, storage)

    def write(self, location: Location, record: Record, *, overwrite: bool, team: Team) -> None:
        writer = FolderWriter(location, record, team)
        writer.warn()
        with staged_together(location, team) as folder:
            if (files := writer.write(folder)) is not None:
                storage = _Storage(arrays=writer.names, files=files)
                manifest = encode_manifest(record, storage, checksums=team.size == 1)
                (folder / MANIFEST).write_bytes(manifest)


class _Reader(Reader):
    """Reads a folder that relume wrote.

    It remembers which files are damaged from the first time that it looks, until `verify`.
    """

    def __init__(self, location: Location, record: Record, storage: _Storage) -> None:
        super().__init__(record, self._fetch_leaf, location)
        self._location, self._storage, self._store = location, storage, Store(location)
        self._known_damage: dict[bool, list[str]] = {}
        outside = [name for name in storage.files if name.startswith("/") or ".." in name]
        if outside or any(leaf.name not in storage.arrays for leaf in record.stored):
            raise CorruptError(f"{location / MANIFEST} does not fit its folder; use another copy")

    def _fetch_leaf(self, leaf: Leaf) -> NDArray[Any] | StoredArray:
        return self._array(leaf) if leaf.nbytes else np.empty(leaf.shape, leaf.dtype)

    def _array(self, leaf: Leaf) -> StoredArray:
        return self._store.as_leaf(self._storage.arrays[leaf.name], leaf)

    def _damage(self, *, data: bool) -> list[str]:
        """Describe each file that has changed. Data files are read only if `data` is set."""
        if data not in self._known_damage:
            self._known_damage[data] = self._find_damage(data=data)
        return self._known_damage[data]

    def _find_damage(self, *, data: bool) -> list[str]:
        damage = []
        for name, (size, checksum) in self._storage.files.items():
            file = self._location / name
            if (found := file.size()) != size:
                problem = "is missing" if found is None else f"has {found} bytes, not {size}"
                damage.append(f"{str(file)!r} {problem}; use another copy")
            elif (data or not _DATA_FILE.fullmatch(name)) and file_checksum(file) != checksum:
                damage.append(f"{str(file)!r} is not what was saved; use another copy")
        return damage

    def probe(self, wanted: Sequence[tuple[Leaf, Box]]) -> None:
        if damage := self._damage(data=False):
            raise CorruptError("\n".join(damage))

    def read(self, requests: Sequence[Request]) -> None:
        try:
            for leaf, box, out in requests:
                # What a job wrote has a CRC in each chunk, so a rank reads only its own.
                if leaf.checksum is None:
                    self._array(leaf).fill(box, out)
                else:
                    super().read([(leaf, box, out)])
        except CorruptError as error:
            # Only TensorStore knows which file holds a leaf, so the checksums name it.
            raise CorruptError("\n".join([str(error), *self._damage(data=True)])) from error

    def verify(self, leaves: Sequence[Leaf]) -> list[str]:
        self._known_damage.clear()
        self._store.forget_chunks()
        if problems := super().verify(leaves):
            return problems
        is_everything = len(leaves) == len(self.record.stored)
        return self._damage(data=True) if is_everything else []

    def close(self) -> None:
        super().close()
        self._store.forget_chunks()
