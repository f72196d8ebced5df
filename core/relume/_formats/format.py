"""What a file format's backend hands the core."""

from collections.abc import Collection, Mapping
from typing import Protocol, runtime_checkable

from relume._data.record import Record
from relume._formats.reader import Reader
from relume._ranks.team import Team
from relume._storage.location import Location


class Format(Protocol):
    """Reads and writes one kind of checkpoint. It may be a `LifeCycle` or `HoldsFiles` too."""

    def open(self, location: Location, *, trust: bool) -> Reader:
        """List the leaves, as cheaply as the format allows, and change nothing on disk."""

    def write(self, location: Location, record: Record, *, overwrite: bool, team: Team) -> None:
        """Store the record durably and atomically, or raise and leave what was there."""


@runtime_checkable
class LifeCycle(Protocol):
    """The optional methods of a `Format` whose checkpoint is a folder. It has all four, or none.

    They let others manage checkpoints without knowing the names of the files. `relume.remove` needs
    them for a folder, and removes a single file without.
    """

    def is_committed(self, location: Location) -> bool:
        """Say whether a save has finished here. It verifies nothing, and should be one look-up."""

    def own_files(self, location: Location) -> list[str]:
        """Name the files of a committed checkpoint, with last the one whose presence commits it.

        Names are relative, with `/` after a sub-folder. Debris and others' files are left out.
        It raises what `open` would, and verifies no data.
        """

    def remove(self, location: Location) -> bool:
        """Remove a checkpoint, or give False and touch nothing if it may be another program's.

        It must stop being committed before any data goes, so that a kill leaves only debris.
        Files that are not the format's own stay, and so does their folder.
        """

    def clear_debris(self, location: Location) -> None:
        """Remove what unfinished saves have left, unless a checkpoint is committed here.

        A save that is still under way here must then fail, and never commit with a file missing.
        """


@runtime_checkable
class HoldsFiles(Protocol):
    """The optional methods of a `Format` that takes `files=`. Without them, that is refused.

    Its `Reader` gives the files back: it sets `files`, and overrides `verify_files`.
    """

    def check_file_names(self, names: Collection[str]) -> None:
        """Raise `UnsupportedError` unless files with these names can stand in one checkpoint."""

    def write_with_files(
        self,
        location: Location,
        record: Record,
        files: Mapping[str, bytes | Location],
        *,
        overwrite: bool,
        team: Team,
    ) -> None:
        """Do as `write`, with this rank's files in the commit. A rank with none calls `write`."""
