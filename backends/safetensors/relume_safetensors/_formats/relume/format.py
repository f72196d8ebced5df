"""The default format: a manifest, and one safetensors file for each rank that has data."""

import secrets

from relume import CorruptError, ExistsError, GroupError, NotFoundError, UnsupportedError
from relume.plugin import Location, Record, Team, encode_manifest
from relume_safetensors._formats.relume.disk_commit import DiskCommit
from relume_safetensors._formats.relume.layout import MAX_MANIFEST
from relume_safetensors._formats.relume.life_cycle import RelumeLifeCycle
from relume_safetensors._formats.relume.names import MANIFEST, data_name, pending_name
from relume_safetensors._formats.relume.reader import RelumeReader
from relume_safetensors._formats.relume.remote_commit import RemoteCommit
from relume_safetensors._formats.relume.reports import Report, storage_of
from relume_safetensors._formats.relume.writer import write_data


class IncompleteError(NotFoundError, CorruptError):
    """Data files with no manifest: a save that never finished, or a checkpoint that lost it."""


class RelumeFormat(RelumeLifeCycle):
    """Every rank writes its own data file, and rank 0 commits them all with the manifest."""

    def own_files(self, location: Location) -> list[str]:
        return self.open(location, trust=False).own_files()

    def open(self, location: Location, *, trust: bool) -> RelumeReader:
        if (size := (location / MANIFEST).size()) is None:
            raise IncompleteError(
                f"{location} has no {MANIFEST}: its save never finished, or the file was removed"
            )
        if size > MAX_MANIFEST:
            raise CorruptError(f"{location / MANIFEST} is past the limit of {MAX_MANIFEST:,} bytes")
        return RelumeReader(location)

    def write(self, location: Location, record: Record, *, overwrite: bool, team: Team) -> None:
        token = secrets.token_hex(8)
        kind = RemoteCommit if location.fs else DiskCommit
        commit = kind(location, token, overwrite) if team.rank == 0 else None
        try:
            # By the time a failure has reached every rank, none of them is still writing.
            with team.failing_together():
                if commit:
                    commit.begin()
                token = team.exchange("begin", token if commit else "", str)[0]
                if not location.fs and (location / pending_name(token)).size() is None:
                    raise _not_shared(location, team.rank)
                mine = write_data(location / data_name(token, team.rank), record.stored)
                reports = [Report(*parts) for parts in team.gather("written", mine)]
                if commit:
                    _check_visible(location, reports)
                    commit.commit(_manifest(record, reports))
        except BaseException as error:
            # A save that finishes removes the files of any that it cannot tell from debris.
            vanished = isinstance(error, FileNotFoundError | GroupError)
            overtaken = vanished and commit and commit.lost()
            if commit:
                commit.abandon()
            if overtaken:
                raise ExistsError(f"another save to {location} finished first") from error
            raise
        finally:
            if commit:
                commit.close()


def _check_visible(location: Location, reports: list[Report]) -> None:
    for rank, report in enumerate(reports):
        if (file := report.data_file) and (location / file.name).size() != file.size:
            raise _not_shared(location, rank)


def _not_shared(location: Location, rank: int) -> GroupError:
    return GroupError(
        f"the files of rank {rank} and of rank 0 are not together in {location}: the ranks do not "
        "share that file system, or something else removed files during the save"
    )


def _manifest(record: Record, reports: list[Report]) -> bytes:
    manifest = encode_manifest(record, storage_of(reports, record.stored), checksums=False)
    if len(manifest) > MAX_MANIFEST:
        raise UnsupportedError(
            f"the manifest would pass the limit of {MAX_MANIFEST:,} bytes; put bulk data in arrays"
        )
    return manifest
