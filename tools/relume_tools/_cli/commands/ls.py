"""`relume ls`: lists a run's steps."""

from typing import Any

from relume.plugin import Location
from relume_tools._cli import terminal
from relume_tools._cli.options import Json, RunFolder
from relume_tools._state.runs import Step, history_of
from relume_tools._state.wording import metrics_text, short_path, size


def ls(run: RunFolder, as_json: Json = False) -> None:
    """List a run's steps, with their sizes and metrics."""
    history = history_of(run)
    if as_json:
        best = next((step.step for step in history if step.best), None)
        steps = [_as_json(step) for step in history]
        terminal.print_json({"path": str(Location(run)), "best": best, "steps": steps})
        return
    if not history:
        terminal.say(f"{run} holds no checkpoints yet.")
        return
    heading = ["step", "size", "status", "metrics"]
    terminal.print_table([heading, *map(_as_row, history)], ">><<", header=True)
    for step in history:
        if step.problem and step.status != "incomplete":
            terminal.say(f"step {step.step}: {short_path(step.problem)}")


def _as_json(step: Step) -> dict[str, Any]:
    names = ("step", "path", "format", "status", "problem", "metrics", "best")
    return {name: getattr(step, name) for name in names} | {"bytes": step.nbytes}


def _as_row(step: Step) -> list[str]:
    stored = size(step.nbytes) if step.status in ("complete", "abandoned") else "-"
    status = "later format" if step.status == "unknown" else step.status
    if step.status != "incomplete" and step.format != "relume":
        status += f" ({step.format})"
    if step.best:
        status += ", best"
    return [str(step.step), stored, status, metrics_text(step.metrics)]
