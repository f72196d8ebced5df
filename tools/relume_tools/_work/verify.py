"""Reads all of a checkpoint, or of a run, and names what is damaged and what was not read."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import relume
from relume import Checkpoint, CorruptError, Leaf
from relume.plugin import Location
from relume_tools._state.folders import is_named_as_state, is_transient, own_files, place_of
from relume_tools._state.runs import Step, was_pruned
from relume_tools._state.sizes import Progress, batches

_BATCH_BYTES = 256 << 20
_OWN_FILES = {
    "dcp": re.compile(r".*\.distcp|\.metadata|relume\.json"),
    "orbax": re.compile(r"_.*|(orbax\.)?checkpoint|manifest\.ocdbt|ocdbt\..*|commit_success\.txt"),
}
"""The files of formats that cannot list their own."""


@dataclass
class Findings:
    """What reading one whole checkpoint showed. It is not changed once it is returned."""

    path: str
    format: str | None = None
    """None if it could not be opened."""
    arrays: int = 0
    nbytes: int = 0
    files: list[str] = field(default_factory=list)
    """The names of what was saved as `files=`."""
    damage: list[str] = field(default_factory=list)
    """Each message once. It is empty if all could be read."""
    damaged_leaves: list[str] = field(default_factory=list)
    checksums: bool | None = None
    """Whether there were checksums to compare with. None if there is damage."""
    beside: list["Findings"] = field(default_factory=list)
    """The other saved files in its folder, such as a trainer's `optimizer.pt`."""
    unchecked: list[str] = field(default_factory=list)
    """The names of what else is in its folder."""

    @property
    def all_damage(self) -> list[str]:
        return [line for findings in (self, *self.beside) for line in findings.damage]


def _damage(checkpoint: Checkpoint, leaves: list[Leaf], *, files: bool = False) -> list[str]:
    try:
        checkpoint.verify(leaves, files=files)
    except CorruptError as error:
        return str(error).splitlines()
    return []


def _damaged_batches(
    checkpoint: Checkpoint, progress: Progress, action: str
) -> Iterator[tuple[list[Leaf], list[str]]]:
    stored = checkpoint.record.stored
    with progress(action, sum(leaf.nbytes for leaf in stored)) as advance:
        for named in batches({leaf.name: leaf for leaf in stored}, _BATCH_BYTES):
            batch = list(named.values())
            if found := _damage(checkpoint, batch):
                yield batch, found
            advance(sum(leaf.nbytes for leaf in batch))


def damage_in(checkpoint: Checkpoint, *, progress: Progress) -> list[str]:
    """Read the arrays through, and describe their damage."""
    damaged = _damaged_batches(
        checkpoint, progress, f"Verifying {os.path.basename(checkpoint.path)}"
    )
    return [line for _, found in damaged for line in found]


def examine(checkpoint: Checkpoint, *, progress: Progress, action: str = "Verifying") -> Findings:
    stored = checkpoint.record.stored
    findings = Findings(
        checkpoint.path,
        checkpoint.format,
        arrays=len(stored),
        nbytes=sum(leaf.nbytes for leaf in stored),
        files=list(checkpoint.files),
    )
    damage = _damage(checkpoint, [], files=True)
    for batch, found in _damaged_batches(checkpoint, progress, action):
        damage += found
        # A missing file is one message that names no leaf, so each is tried alone.
        findings.damaged_leaves += [leaf.name for leaf in batch if _damage(checkpoint, [leaf])]
    findings.damage = list(dict.fromkeys(damage))
    findings.checksums = None if damage else checkpoint.verify([])
    return findings


def examine_folder(
    checkpoint: Checkpoint,
    opened: str,
    *,
    trust: bool,
    progress: Progress,
    action: str = "Verifying",
) -> Findings:
    """Examine a checkpoint, and whatever other saved state is in its folder."""
    findings = examine(checkpoint, progress=progress, action=action)
    folder = place_of(checkpoint, opened)
    if not folder.names:
        return findings
    own = own_files(checkpoint.format, folder)
    own_entries = {name.partition("/")[0] for name in own or ()}
    for name in folder.names:
        if name in own_entries or is_transient(name):
            continue
        if is_named_as_state(name):
            if other := _examine_file(folder / name, trust=trust, progress=progress):
                findings.beside.append(other)
            else:
                findings.unchecked.append(name)
        elif own is not None or _is_left_out(checkpoint.format, folder / name):
            findings.unchecked.append(name)
    return findings


def _is_left_out(format: str, entry: Location) -> bool:
    """Orbax's sub-folders are its items. Any other format has the whole folder to itself."""
    if format not in _OWN_FILES or (format == "orbax" and entry.names):
        return False
    return not _OWN_FILES[format].fullmatch(entry.name)


def _examine_file(file: Location, *, trust: bool, progress: Progress) -> Findings | None:
    """Give None for a file that may be sound, and that relume cannot read."""
    try:
        with relume.open(file, trust=trust) as checkpoint:
            return examine(checkpoint, progress=progress, action="Verifying what is beside it")
    except CorruptError as error:
        return Findings(str(file), damage=str(error).splitlines())
    except relume.Error:
        return None


def examine_run(
    steps: Sequence[Step], *, trust: bool, progress: Progress
) -> Iterator[tuple[Step, Findings | None]]:
    """Examine each step in turn. One that is unfinished, or was pruned meanwhile, gives None."""
    for number, step in enumerate(steps, 1):
        if step.status == "incomplete":
            yield step, None
            continue
        action = f"Step {step.step} ({number} of {len(steps)})"
        findings: Findings | None
        try:
            with relume.open(step.path, trust=trust) as checkpoint:
                findings = examine_folder(
                    checkpoint, step.path, trust=trust, progress=progress, action=action
                )
        except (relume.Error, FileNotFoundError) as error:
            unread = Findings(step.path, damage=str(error).splitlines())
            findings = None if was_pruned(step, error) else unread
        yield step, findings
