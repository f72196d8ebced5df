"""The save of one step of a run, which may be staged first, and may take an earlier step's files.

capture -> assign writers -> stage this rank's share | hash and write -> commit
                                                     | training goes on from here
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from relume._data.record import Record
from relume._formats.detect import DEFAULT_FORMAT
from relume._plugins import registry
from relume._ranks.team import Team
from relume._save.agree import Agreement, agree_on_record
from relume._save.replicas import digests_in_place
from relume._save.save import agree_and_write, check_vacant, saving, saving_to
from relume._save.snapshot import Snapshot
from relume._save.stage import Staged, Staging
from relume._storage.location import Location

EarlierSteps = tuple[Location | None, Location | None]
"""The step before a save, and the step that it may take files from."""


class Series(Protocol):
    """The default format's writer for one rank of a run. It remembers what it has written."""

    def written_by_first(self, metadata: Mapping[str, Any]) -> set[str]:
        """Give the paths of the leaves that rank 0 may write whole, whatever its share."""

    def wrote_last(self, location: Location) -> bool:
        """Say on rank 0, with one short read, whether its last save is the checkpoint here."""

    def write(
        self,
        location: Location,
        record: Record,
        files: Mapping[str, bytes | Location],
        *,
        overwrite: bool,
        team: Team,
        staged: Staged | None,
        earlier: EarlierSteps | None,
    ) -> None:
        """Do as `write_with_files`. With no `earlier`, it lays nothing out for reuse either."""


def new_series() -> Series:
    series: Series = registry.implementation(registry.format_named(DEFAULT_FORMAT)).series()
    return series


@dataclass(kw_only=True)
class StepSave:
    """One step on its way to its place. After `stage` it holds nothing that training changes."""

    location: Location
    state: Snapshot | Agreement
    metadata: dict[str, Any]
    files: Mapping[str, bytes | Location]
    overwrite: bool
    series: Series
    earlier: EarlierSteps | None
    _staging: Staging | None = None

    def stage(self, staging: Staging, team: Team) -> None:
        """Agree on who writes what, and copy this rank's share. Every rank calls it."""
        snapshot = self.state
        assert isinstance(snapshot, Snapshot)
        sums, hashes = digests_in_place(snapshot.record) if team.size > 1 else ({}, {})
        step = saving_to(self.location)
        self.state = agree_on_record(snapshot, sums | hashes, team, step, whole=False)
        record = self.state.record
        paths = self.series.written_by_first(self.metadata) if team.rank == 0 else set()
        whole = {record.owner(record.leaves[path]) for path in paths & record.leaves.keys()}
        by_array = {leaf.array: digest for leaf, digest in hashes.items() if leaf.array}
        staging.fill(record, whole, by_array)
        self._staging = staging
        team.exchange("staged")

    def write(self, group: object, timeout: float) -> None:
        spec, team = registry.format_named(DEFAULT_FORMAT), Team(group, timeout, "save")

        def write_record(record: Record) -> None:
            record.metadata = self.metadata
            self.series.write(
                self.location,
                record,
                self.files,
                overwrite=self.overwrite,
                team=team,
                staged=self._staging.staged() if self._staging else None,
                earlier=self.earlier,
            )
            team.exchange("committed")

        def write() -> int:
            if team.rank == 0:
                check_vacant(self.location, spec, self.overwrite)
            if isinstance(self.state, Snapshot):
                return agree_and_write(self.location, self.state, spec, team, write_record)
            write_record(self.state.record)
            return self.state.nbytes

        saving(self.location, team, timeout, write)
