"""`relume prune`: removes the steps that a run with these options would."""

import re
from typing import Annotated, Literal

import typer

import relume
from relume.plugin import Location
from relume_tools._cli import terminal
from relume_tools._cli.options import Json, RunFolder
from relume_tools._state.runs import history_of
from relume_tools._state.wording import size, steps_text

_BEST = re.compile(r"(?P<metric>.+)[:,](?P<mode>min|max)([:,](?P<count>[1-9]\d*))?")


def prune(
    run: RunFolder,
    keep_last: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep the newest N steps.")
    ] = None,
    keep_best: Annotated[
        str | None,
        typer.Option(metavar="METRIC:min|max[:N]", help="Keep the best, as in loss:min:2."),
    ] = None,
    keep_every: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep each multiple of N.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    as_json: Json = False,
) -> None:
    """Remove the steps that no --keep option keeps, by the rules of Run."""
    from relume_tools._work.prune import require_metric, require_sound_successor

    if keep_last is None and keep_best is None and keep_every is None:
        raise typer.BadParameter("say what to keep, with --keep-last, --keep-best or --keep-every")
    best = None if keep_best is None else _parsed_best(keep_best)
    history = history_of(run)
    if best:
        require_metric(best[0], history, run)
    pruned = relume.Run(
        run, keep_last=keep_last, keep_best=best, keep_every=keep_every, group=False
    )
    removed = pruned.prune(dry_run=True)
    if not dry_run:
        if removed:
            require_sound_successor(history, removed, terminal.progress)
        removed = pruned.prune()
    gone = [step for step in history if step.step in removed]
    kept = [step.step for step in history if step not in gone and step.status != "incomplete"]
    nbytes = sum(step.nbytes for step in gone)
    if as_json:
        report = {"path": str(Location(run)), "dry_run": dry_run, "removed": removed}
        terminal.print_json(report | {"kept": kept, "bytes": nbytes})
        return
    if removed:
        verb = "Would remove" if dry_run else "Removed"
        terminal.say(f"{verb} {steps_text(removed)}: {size(nbytes)}.")
    else:
        terminal.say("There is nothing to remove.")
    if kept:
        terminal.say(f"{'Would keep' if dry_run else 'Kept'} {steps_text(kept)}.")
    if not best and (lost := [step.step for step in gone if step.best]):
        terminal.complain("warning", f"step {lost[0]} is the run's best; --keep-best keeps it")


def _parsed_best(text: str) -> tuple[str, Literal["min", "max"], int]:
    if not (found := _BEST.fullmatch(text)):
        raise typer.BadParameter(f"{text!r} is not METRIC:min|max[:N], such as loss:min:2")
    return found["metric"], "min" if found["mode"] == "min" else "max", int(found["count"] or 1)
