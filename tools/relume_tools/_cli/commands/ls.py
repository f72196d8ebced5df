"""`relume ls`: lists a run's steps."""

from typing import Any

from relume.plugin import Location
from relume_tools._cli import terminal
from relume_tools._cli.options import Json, RunFolder
from relume_tools._state.runs import Step, history_of
from relume_tools._state.wording import metrics_text, short_path, size
from relume_tools._work.added import bytes_added


def ls(run: RunFolder, as_json: Json = False) -> None:
    """List a run's steps, with their sizes, what each added, and their metrics."""
    history = history_of(run)
    added = bytes_added(history)
    if as_json:
        best = next((step.step for step in history if step.best), None)
        steps = [_as_json(step) | {"added": added[step.step]} for step in history]
        terminal.print_json({"path": str(Location(run)), "best": best, "steps": steps})
        return
    if not history:
        terminal.say(f"{run} holds no checkpoints yet.")
        return
    rows = [["step", "size", "added", "status", "metrics"]]
    rows += [_as_row(step, added[step.step]) for step in history]
    if any(added[step.step] != step.nbytes for step in history):
        terminal.print_table(rows, ">>><<", header=True)
    else:
        terminal.print_table([[*row[:2], *row[3:]] for row in rows], ">><<", header=True)
    for step in history:
        if step.problem and step.status != "incomplete":
            terminal.say(f"step {step.step}: {short_path(step.problem)}")


def _as_json(step: Step) -> dict[str, Any]:
    names = ("step", "path", "format", "status", "problem", "metrics", "best")
    return {name: getattr(step, name) for name in names} | {"bytes": step.nbytes}


def _as_row(step: Step, added: int) -> list[str]:
    has_data = step.status in ("complete", "abandoned")
    sizes = [size(nbytes) if has_data else "-" for nbytes in (step.nbytes, added)]
    status = "later format" if step.status == "unknown" else step.status
    if step.status != "incomplete" and step.format != "relume":
        status += f" ({step.format})"
    if step.best:
        status += ", best"
    return [str(step.step), *sizes, status, metrics_text(step.metrics)]
