"""`relume copy`: copies a checkpoint or a whole run, verified."""

from typing import TYPE_CHECKING, Annotated

import relume
from relume.plugin import Location
from relume_tools._cli import terminal
from relume_tools._cli.options import Destination, Json, Overwrite, Trust, path_argument
from relume_tools._state.files import keep_apart
from relume_tools._state.runs import steps_in
from relume_tools._state.wording import plural, short_path, size

if TYPE_CHECKING:
    from relume_tools._work.copy.files import Job


def copy(
    source: Annotated[str, path_argument("SRC", "A checkpoint, or a whole run.")],
    destination: Destination,
    overwrite: Overwrite = False,
    as_json: Json = False,
    trust: Trust = False,
) -> int:
    """Copy a checkpoint or a run, and verify it. Run it again to go on after an interruption."""
    from relume_tools._work.copy.checkpoint import copy_checkpoint
    from relume_tools._work.copy.files import Job
    from relume_tools._work.copy.run import copy_run

    keep_apart(destination, source)
    job = Job(overwrite=overwrite, progress=terminal.progress)
    steps = None
    if history := steps_in(source):
        steps = copy_run(source, destination, history, job, trust=trust)
    else:
        with relume.open(source, trust=trust) as checkpoint:
            if steps_in(destination, last=1):
                raise relume.ExistsError(
                    f"{destination} is a run, and {source} is one checkpoint; name the path that "
                    "the copy is to have"
                )
            copy_checkpoint(checkpoint, Location(source), Location(destination), job)
    is_whole = not job.left and steps != []
    if as_json:
        report = {
            "source": str(Location(source)),
            "path": str(Location(destination)),
            "ok": is_whole,
            "steps": steps,
            "bytes_sent": job.sent,
            "bytes_found": job.found,
            "left": job.left,
            "passed_over": job.passed_over,
        }
        terminal.print_json(report)
    else:
        _print_text(job, source if steps is None else plural(len(steps), "step"), destination)
    return 0 if is_whole else 1


def _print_text(job: "Job", what: str, destination: str) -> None:
    found = f", and {size(job.found)} were there already" if job.found else ""
    terminal.say(f"Copied {what} to {destination}, verified: {size(job.sent)} sent{found}.")
    for path, reason in job.passed_over.items():
        terminal.say(f"Passed over {short_path(path)}: {reason}.")
    for path, reason in job.left.items():
        terminal.say(f"Left {short_path(path)}: {short_path(reason)}.", fg="red")
