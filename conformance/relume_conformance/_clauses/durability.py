"""The clause on a loss of power, which keeps only what was synced, and in any order."""

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path

from relume_conformance._clauses.commits import NEW, modes, nothing_is_lost, prepare
from relume_conformance._clauses.storage import needs_write, save
from relume_conformance._harness.compare import refused, require
from relume_conformance._harness.disk import before_each_change, before_each_sync
from relume_conformance._harness.processes import elsewhere
from relume_conformance._harness.subject import Subject
from relume_conformance._harness.trial import Trial
from relume_conformance._inputs.samples import noise

_SMALL, _LARGE = 3, 1_100_003
"""Lengths of an array, since a format may write each another way."""
Content = bytes | dict[str, int]
"""What a file holds, or the inode of each name in a folder."""


@needs_write
def survives_power_loss(trial: Trial) -> None:
    def is_synced(case: tuple[bool, int]) -> None:
        (overwrite, size), root = case, trial.path().parent
        path = prepare(subject, root / "new folder" / "checkpoint", overwrite)
        if not elsewhere(_save_and_judge, subject, root, path, overwrite, size):
            trial.not_shown = ["the order of the syncs, since no rename or link was seen"]

    def sync_fails(overwrite: bool) -> None:
        def fail(status: os.stat_result) -> None:
            if stat.S_ISREG(status.st_mode):
                raise OSError(errno.EIO, "the disk failed")

        path = prepare(subject, trial.path(), overwrite)
        with before_each_sync(fail), refused(OSError, "a save whose data cannot be synced"):
            save(subject, path, NEW, overwrite=overwrite)
        nothing_is_lost(subject, path, overwrite, may_be_new=False)

    subject = trial.subject
    trial.each([*((mode, _SMALL) for mode in modes(subject)), (False, _LARGE)], is_synced)
    trial.each(modes(subject), sync_fails)


def _content(path: Path) -> Content:
    if path.is_dir():
        return {entry.name: entry.stat().st_ino for entry in path.iterdir()}
    return path.read_bytes()


class _Disk:
    """What would be left under a folder if the power went: now, and at the moment of the commit."""

    def __init__(self, root: Path, checkpoint: Path) -> None:
        self._root, self._checkpoint = root, checkpoint
        self.synced = {path.stat().st_ino: _content(path) for path in self.paths()}
        self.at_commit: dict[int, Content] = {}
        self.committed: Path | None = None
        """The last name to be moved or linked into the checkpoint."""
        self.source = root
        """Where that came from."""

    def paths(self) -> list[Path]:
        walk = os.walk(self._root)
        return [Path(folder, name) for folder, _, names in walk for name in ("", *names)]

    def sync(self, status: os.stat_result) -> None:
        for path in self.paths():
            with suppress(FileNotFoundError):  # Another thread is at work.
                if path.stat().st_ino == status.st_ino:
                    self.synced[status.st_ino] = _content(path)

    def change(self, event: str, names: list[str]) -> None:
        if event in ("os.rename", "os.link") and Path(names[1]).is_relative_to(self._checkpoint):
            self.at_commit, self.committed = dict(self.synced), Path(names[1])
            self.source = Path(names[0])


def _save_and_judge(subject: Subject, root: Path, path: Path, overwrite: bool, size: int) -> bool:
    """Require that all is synced in the right order. Say whether the commit could be seen."""
    disk = _Disk(root, path)
    before_each_change(disk.change)
    with before_each_sync(disk.sync):
        save(subject, path, NEW | {"big": noise(0, (size,))}, overwrite=overwrite)
    require(
        disk.source.is_relative_to(root),
        f"it is written in {disk.source.parent}, which may be on another file system, so that "
        "moving it is not atomic; write beside the checkpoint",
    )
    own = [part for part in disk.paths() if part.is_relative_to(path)]
    for part in [*own, *path.parents[:2]]:
        name = part.relative_to(root.parent)
        problem = _unsynced(part, disk.synced)
        require(not problem, f"when the save returns, {name} {problem}; use Location.sync")
        if disk.committed and part in own:
            problem = _unsynced(part, disk.at_commit, but=disk.committed)
            require(not problem, f"at the commit, {name} {problem}; sync it before it is published")
    return disk.committed is not None


def _unsynced(path: Path, synced: dict[int, Content], but: Path | None = None) -> str:
    now, lasting = _content(path), synced.get(path.stat().st_ino)
    if isinstance(now, bytes):
        if lasting is None:
            return "has not been synced"
        return "" if lasting == now else "was written to after its sync, perhaps by a late flush"
    entries = lasting if isinstance(lasting, dict) else {}
    lost = [name for name in now if entries.get(name) != now[name] and path / name != but]
    return f"is a folder that has not been synced since it got {lost[0]!r}" if lost else ""
