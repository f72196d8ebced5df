"""Orbax folders. One that relume wrote has a manifest beside Orbax's own files."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from relume import CorruptError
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
from relume_jax._formats.orbax.foreign import open_foreign
from relume_jax._formats.orbax.zarr import Store
from relume_jax._formats.specs import MANIFEST

_DATA_FOLDER = "d/"


class _Storage(msgspec.Struct):
    arrays: dict[str, str]
    """Orbax's name for each stored leaf."""
    files: dict[str, tuple[int, str]]
    """The size and checksum of each of Orbax's files."""


class OrbaxFormat:
    def open(self, location: Location, *, trust: bool) -> Reader:
        if MANIFEST not in location.names:
            return open_foreign(location)
        manifest = location / MANIFEST
        return _Reader(location, *decode_manifest(manifest.read(), manifest, _Storage))

    def write(self, location: Location, record: Record, *, overwrite: bool, team: Team) -> None:
        # Only writing needs Orbax and JAX, which are slow to import.
        from relume_jax._formats.orbax.writer import write_tree

        with location.staged(overwrite=overwrite) as scratch:
            (folder := Path(scratch)).mkdir()
            arrays = write_tree(folder, record)
            paths = sorted(path for path in folder.rglob("*") if path.is_file())
            files = {
                path.relative_to(folder).as_posix(): (
                    path.stat().st_size,
                    _checksum(Location(path)),
                )
                for path in paths
            }
            (folder / MANIFEST).write_bytes(encode_manifest(record, _Storage(arrays, files)))


def _checksum(location: Location) -> str:
    digest = xxh3_64()
    with location.open() as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


class _Reader(Reader):
    def __init__(self, location: Location, record: Record, storage: _Storage) -> None:
        super().__init__(record, self._whole, location)
        self._location, self._storage, self._store = location, storage, Store(location.path)
        outside = [name for name in storage.files if name.startswith("/") or ".." in name]
        if outside or any(leaf.name not in storage.arrays for leaf in record.stored):
            raise CorruptError(f"{location / MANIFEST} does not fit its folder; use another copy")

    def _whole(self, leaf: Leaf) -> NDArray[Any]:
        if not leaf.nbytes:
            return np.empty(leaf.shape, leaf.dtype)
        return self._store.read(self._storage.arrays[leaf.name], leaf.shape, leaf.dtype)

    def _damage(self, *, data: bool) -> list[str]:
        """Describe each file that has changed. Data files are read only if `data` is set."""
        damage = []
        for name, (size, checksum) in self._storage.files.items():
            file = self._location / name
            if (found := file.size()) != size:
                problem = "is missing" if found is None else f"has {found} bytes, not {size}"
                damage.append(f"{str(file)!r} {problem}; use another copy")
            elif (data or not name.startswith(_DATA_FOLDER)) and _checksum(file) != checksum:
                damage.append(f"{str(file)!r} is not what was saved; use another copy")
        return damage

    @cached_property
    def _plain_damage(self) -> list[str]:
        return self._damage(data=False)

    @cached_property
    def _all_damage(self) -> list[str]:
        return self._damage(data=True)

    def probe(self, wanted: Sequence[tuple[Leaf, Box]]) -> None:
        if self._plain_damage:
            raise CorruptError("\n".join(self._plain_damage))

    def read(self, requests: Sequence[Request]) -> None:
        try:
            super().read(requests)
        except CorruptError as error:
            # Only TensorStore knows which file holds a leaf, so the checksums name it.
            raise CorruptError("\n".join([str(error), *self._all_damage])) from error

    def verify(self, leaves: Sequence[Leaf]) -> list[str]:
        self.__dict__.pop("_plain_damage", None)
        self.__dict__.pop("_all_damage", None)
        everything = len(leaves) == len(self.record.stored)
        return super().verify(leaves) or (self._all_damage if everything else [])
