"""One save, as each rank takes part in it: all write their data, and rank 0 commits it."""

import errno
import secrets
from collections.abc import Iterator, Mapping
from itertools import chain, count

from relume import ExistsError, GroupError, UnsupportedError
from relume.plugin import Location, Record, Team, encode_manifest
from relume_safetensors._formats.relume.disk_commit import DiskCommit
from relume_safetensors._formats.relume.files.claims import unite_files
from relume_safetensors._formats.relume.files.content import Content, describe, stage
from relume_safetensors._formats.relume.layout import MAX_MANIFEST, Attachment, Claim
from relume_safetensors._formats.relume.named import NamedWeights, write_named_weights
from relume_safetensors._formats.relume.names import data_name, pending_name
from relume_safetensors._formats.relume.remote_commit import RemoteCommit
from relume_safetensors._formats.relume.reports import Report, message_of, reports_in, storage_of
from relume_safetensors._formats.relume.share import Share
from relume_safetensors._formats.relume.visibility import (
    may_be_bucket,
    require_seen_by_first,
    require_visible,
)
from relume_safetensors._formats.relume.writer import tensors_of

_Offer = tuple[str, tuple[Attachment, ...], bool, tuple[str, ...]]
"""A rank's files, and from rank 0: the token, whether to try the mount, and what it has written."""


def save(
    location: Location,
    record: Record,
    files: Mapping[str, Content],
    share: Share,
    *,
    overwrite: bool,
    team: Team,
) -> bytes | None:
    """Give rank 0 the start of the manifest, which tells this save from any other."""
    token = secrets.token_hex(8)
    kind = RemoteCommit if location.fs else DiskCommit
    commit = kind(location, token, overwrite) if team.rank == 0 else None
    named = NamedWeights({})
    # A rank's first file has its own number, and its others have numbers that are no rank's.
    numbers = count(team.rank + team.size, team.size)
    try:
        # By the time a failure has reached every rank, none of them is still writing.
        with team.failing_together():
            if commit:
                commit.begin()
                places = _places(location, token, numbers)
                named = write_named_weights(location, record, files, share, places)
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
            places = _places(location, token, chain([team.rank], numbers))
            mine = share.store(tensors_of(rest), {}, places, may_split=True)
            by_rank = list(map(reports_in, team.gather("written", message_of(mine))))
            if commit:
                _check_visible(location, by_rank)
                reports = [*chain(*by_rank), *map(Report.of, named.data)]
                commit.commit(_manifest(record, reports, claim), files)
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
    return commit.seal if commit else None


def _places(folder: Location, token: str, numbers: Iterator[int]) -> Iterator[Location]:
    return (folder / data_name(token, number) for number in numbers)


def _check_visible(location: Location, by_rank: list[list[Report]]) -> None:
    for rank, reports in enumerate(by_rank):
        for file in (report.data_file for report in reports):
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
