"""`relume rewind`: has a run go on from an earlier step."""

from typing import Annotated

import typer

import relume
from relume.plugin import Location
from relume_tools._cli import terminal
from relume_tools._cli.options import Json, RunFolder
from relume_tools._state.runs import history_of
from relume_tools._state.wording import steps_text


def rewind(
    run: RunFolder,
    step: Annotated[int, typer.Argument(min=0, metavar="STEP", help="The step to go on from.")],
    as_json: Json = False,
) -> None:
    """Abandon the steps after STEP, so that the run resumes there. Nothing is deleted."""
    history_of(run, last=1)  # It refuses what is no run, where a rewind to 0 would make one.
    abandoned = relume.Run(run, group=False).rewind(step)
    steps = relume.Run(run).steps()
    if as_json:
        report = {"path": str(Location(run)), "step": step, "abandoned": abandoned, "steps": steps}
        terminal.print_json(report)
        return
    done = f"Abandoned {steps_text(abandoned)}." if abandoned else "No step was abandoned."
    terminal.say(
        f"{done} {run} now {f'resumes from step {steps[-1]}' if steps else 'starts afresh'}."
    )
