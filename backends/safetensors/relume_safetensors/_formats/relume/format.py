"""The default format: a manifest, and safetensors files from each rank that has data."""

import errno
from collections.abc import Collection, Mapping
from functools import partial

from relume import CorruptError, NotFoundError
from relume.plugin import Location, Record, Team
from relume_safetensors._formats.relume.files.content import Content
from relume_safetensors._formats.relume.layout import MAX_MANIFEST
from relume_safetensors._formats.relume.life_cycle import RelumeLifeCycle
from relume_safetensors._formats.relume.names import MANIFEST, check_file_names
from relume_safetensors._formats.relume.reader import RelumeReader
from relume_safetensors._formats.relume.reuse.series import Series
from relume_safetensors._formats.relume.save import save
from relume_safetensors._formats.relume.share import Share


class IncompleteError(NotFoundError, CorruptError):
    """Data files with no manifest: a save that never finished, or a checkpoint that lost it."""


class RelumeFormat(RelumeLifeCycle):
    """Every rank writes its own data files, and rank 0 commits them all with the manifest."""

    def own_files(self, location: Location) -> list[str]:
        return self.open(location, trust=False).own_files()

    def open(self, location: Location, *, trust: bool) -> RelumeReader:
        return RelumeReader(location, _read_manifest(location))

    def write(self, location: Location, record: Record, *, overwrite: bool, team: Team) -> None:
        self.write_with_files(location, record, {}, overwrite=overwrite, team=team)

    def check_file_names(self, names: Collection[str]) -> None:
        check_file_names(names)

    def write_with_files(
        self,
        location: Location,
        record: Record,
        files: Mapping[str, Content],
        *,
        overwrite: bool,
        team: Team,
    ) -> None:
        save(location, record, files, Share(), overwrite=overwrite, team=team)

    def series(self) -> Series:
        """Give what writes one rank's part of a run's steps, one after the other."""
        return Series(partial(self.open, trust=False))


def _read_manifest(location: Location) -> bytes:
    manifest = location / MANIFEST
    size = manifest.size()
    while size is not None:
        if size > MAX_MANIFEST:
            raise CorruptError(f"{manifest} is past the limit of {MAX_MANIFEST:,} bytes")
        if not location.fs:
            return manifest.read()
        # One byte more shows a manifest that has been replaced by a longer one.
        text = manifest.read(0, size + 1) if size else b""
        if len(text) == size:
            return text
        # A reply that is cut short must not pass for damage.
        expected, size = size, manifest.size()
        if size == expected:
            raise OSError(errno.EIO, f"{manifest} sent {len(text):,} of its {size:,} bytes")
    raise IncompleteError(
        f"{location} has no {MANIFEST}: its save never finished, or the file was removed"
    )
