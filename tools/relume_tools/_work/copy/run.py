"""Copies a whole run: its rewinds, then its steps from the newest down, then all else."""

from collections.abc import Sequence

import relume
from relume import ExistsError
from relume.plugin import Location
from relume_tools._state.folders import holds_checkpoint, life_cycle
from relume_tools._state.runs import Step, current, steps_in, was_pruned, with_status
from relume_tools._state.wording import steps_text
from relume_tools._work.copy.checkpoint import copy_checkpoint, prefix_files
from relume_tools._work.copy.files import Job, copy_file, copy_others, differs

_REWIND_RECORD = "relume-rewind.json"


def copy_run(
    source: str, destination: str, history: Sequence[Step], job: Job, *, trust: bool
) -> list[int]:
    """Give the steps that are now whole in the copy. The job's account has the others."""
    folder, target = Location(source), Location(destination)
    _refuse_another_run(source, destination, history, overwrite=job.overwrite)
    # These go first, or an abandoned step might be the newest of an interrupted copy.
    _copy_rewinds(folder, destination, history, job)
    copied, taken = [], {_REWIND_RECORD}
    for step in sorted(history, key=lambda step: (step.status == "abandoned", -step.step)):
        name = Location(step.path).name
        taken |= {name, *prefix_files(folder / name)}
        if _copy_step(step, target / name, job, trust=trust):
            copied.append(step.step)
    # A step that was begun since the listing is for the next copy.
    others = [name for name in folder.names if name not in taken]
    newer = {Location(step.path).name for step in steps_in(source)}
    copy_others(folder, target, [name for name in others if name not in newer], job)
    return sorted(copied)


def _copy_rewinds(folder: Location, destination: str, history: Sequence[Step], job: Job) -> None:
    ours, theirs = folder / _REWIND_RECORD, Location(destination) / _REWIND_RECORD
    record = ours.read() if _REWIND_RECORD in folder.names else None
    if theirs.size() is not None and theirs.read() != record:
        if not job.overwrite:
            raise ExistsError(
                f"{destination} has other rewinds than {folder}; pass --overwrite to replace them, "
                "and to remove the steps that only they abandon"
            )
        # Under the new record these would come back to life.
        abandoned = with_status(history, "abandoned")
        for step in steps_in(destination):
            if (
                step.status == "abandoned"
                and step.step not in abandoned
                and life_cycle(step.format)
            ):
                relume.remove(step.path)
        if record is None:
            theirs.remove()
    if record is not None:
        copy_file(ours, theirs, job, overwrite=True)


def _copy_step(step: Step, target: Location, job: Job, *, trust: bool) -> bool:
    if step.status == "incomplete":
        job.passed_over[step.path] = step.problem
        return False
    try:
        with relume.open(step.path, trust=trust) as checkpoint:
            copy_checkpoint(checkpoint, Location(step.path), target, job)
    except (relume.Error, FileNotFoundError) as error:
        if was_pruned(step, error) and not Location(step.path).exists():
            job.passed_over[step.path] = "it was removed meanwhile"
        else:
            job.left[step.path] = str(error).splitlines()[0]
        return False
    return True


def _refuse_another_run(
    source: str, destination: str, history: Sequence[Step], *, overwrite: bool
) -> None:
    """The destination may hold an earlier copy of this run, but two runs must never be mixed."""
    target = Location(destination)
    if target.size() is not None:
        raise ExistsError(f"{target} is a file, and a run is a folder; choose another path")
    present = steps_in(destination)
    if not present and holds_checkpoint(target):
        raise ExistsError(f"{target} holds one checkpoint, and no run; choose another path")
    ours = {step.step: step for step in history if step.status != "incomplete"}
    newest = max((step.step for step in current(history)), default=-1)
    if later := [s.step for s in current(present) if s.step > newest and s.step not in ours]:
        raise ExistsError(
            f"{destination} holds {steps_text(later)}, later than any of {source}, so a job would "
            "not resume from the copy; choose another path"
        )
    if not overwrite:
        for step in present:
            if step.status != "incomplete" and step.step in ours and _differ(ours[step.step], step):
                raise differs(Location(step.path))


def _differ(ours: Step, theirs: Step) -> bool:
    """Compare the files that commit two steps. Those of other tools are compared as they come."""
    if not (ours.format == theirs.format and (cycle := life_cycle(ours.format))):
        return False
    folder = Location(ours.path)
    try:
        last = cycle.own_files(folder)[-1]
        return (folder / last).read() != (Location(theirs.path) / last).read()
    except (relume.Error, FileNotFoundError):
        return False
