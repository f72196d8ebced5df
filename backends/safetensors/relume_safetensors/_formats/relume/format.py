"""The default format: a manifest, and one safetensors file for each rank that has data."""

import errno
import secrets
from collections.abc import Collection, Mapping

from relume import CorruptError, ExistsError, GroupError, NotFoundError, UnsupportedError
from relume.plugin import Location, Record, Team, encode_manifest
from relume_safetensors._formats.relume.disk_commit import DiskCommit
from relume_safetensors._formats.relume.files.claims import unite_files
from relume_safetensors._formats.relume.files.content import Content, describe, stage
from relume_safetensors._formats.relume.layout import MAX_MANIFEST, Attachment, Claim
from relume_safetensors._formats.relume.life_cycle import RelumeLifeCycle
from relume_safetensors._formats.relume.named import NamedWeights, write_named_weights
from relume_safetensors._formats.relume.names import (
    MANIFEST,
    check_file_names,
    data_name,
    pending_name,
)
from relume_safetensors._formats.relume.reader import RelumeReader
from relume_safetensors._formats.relume.remote_commit import RemoteCommit
from relume_safetensors._formats.relume.reports import Report, storage_of
from relume_safetensors._formats.relume.visibility import (
    may_be_bucket,
    require_seen_by_first,
    require_visible,
)
from relume_safetensors._formats.relume.writer import write_data

_Offer = tuple[str, list[Attachment], bool, list[str]]
"""A rank's files, and from rank 0: the token, whether to try the mount, and what it has written."""


class IncompleteError(NotFoundError, CorruptError):
    """Data files with no manifest: a save that never finished, or a checkpoint that lost it."""


class RelumeFormat(RelumeLifeCycle):
    """Every rank writes its own data file, and rank 0 commits them all with the manifest."""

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
        token = secrets.token_hex(8)
        kind = RemoteCommit if location.fs else DiskCommit
        commit = kind(location, token, overwrite) if team.rank == 0 else None
        named = NamedWeights({})
        try:
            # By the time a failure has reached every rank, none of them is still writing.
            with team.failing_together():
                if commit:
                    commit.begin()
                    named = write_named_weights(location, token, record, files, ranks=team.size)
                    files = named.files
                offer = (
                    token if commit else "",
                    [describe(name, content) for name, content in files.items()],
                    team.rank == 0 and team.size > 1 and may_be_bucket(location),
                    named.leaves,
                )
                offers = team.exchange("begin", offer, _Offer)
                token, _, needs_trial, ahead = offers[0]
                if not location.fs:
                    require_visible(location / pending_name(token), None, team.rank)
                if needs_trial:
                    require_seen_by_first(location, team)
                claim, writers = unite_files(token, [offered for _, offered, _, _ in offers])
                if commit:
                    commit.claim(claim)
                else:
                    mine_alone = {name: files[name] for name in files if writers[name] == team.rank}
                    stage(location, claim, mine_alone)
                written = set(ahead)
                rest = [leaf for leaf in record.stored if leaf.name not in written]
                mine = write_data(location / data_name(token, team.rank), rest)
                reports = [Report(*parts) for parts in team.gather("written", mine)]
                if commit:
                    _check_visible(location, reports)
                    commit.commit(_manifest(record, reports + named.reports, claim), files)
        except BaseException as error:
            # A save that finishes removes the files of any that it cannot tell from debris.
            # NFS calls a file stale if it is open here and another machine has removed it.
            is_stale = isinstance(error, OSError) and error.errno == errno.ESTALE
            vanished = is_stale or isinstance(error, FileNotFoundError | GroupError)
            overtaken = vanished and commit and commit.lost()
            if commit:
                commit.abandon()
            if overtaken:
                raise ExistsError(f"another save to {location} finished first") from error
            raise
        finally:
            if commit:
                commit.close()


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


def _check_visible(location: Location, reports: list[Report]) -> None:
    for rank, report in enumerate(reports):
        if file := report.data_file:
            require_visible(location / file.name, file.size, rank)


def _manifest(record: Record, reports: list[Report], claim: Claim) -> bytes:
    storage = storage_of(reports, record.stored)
    if claim.files:
        storage["attached"] = claim
    manifest = encode_manifest(record, storage, checksums=False)
    if len(manifest) > MAX_MANIFEST:
        raise UnsupportedError(
            f"the manifest would pass the limit of {MAX_MANIFEST:,} bytes; put bulk data in arrays"
        )
    return manifest
