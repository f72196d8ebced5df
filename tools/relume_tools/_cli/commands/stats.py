"""`relume stats`: norms and non-finite counts, of a checkpoint or step by step."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

import relume
from relume import NotFoundError
from relume.plugin import Location
from relume_tools._cli import terminal
from relume_tools._cli.options import Json, Only, Trust, path_argument
from relume_tools._cli.plot import Series, print_plot
from relume_tools._state.prefixes import only
from relume_tools._state.runs import Step, current, steps_in, warn_of_loose_files, with_status
from relume_tools._state.wording import (
    count,
    listed,
    metrics_text,
    plural,
    short_path,
    steps_text,
)

if TYPE_CHECKING:
    from relume_tools._work.stats.checkpoint import Measures, Selection
    from relume_tools._work.stats.run import Course, MeasuredStep
    from relume_tools._work.stats.tally import Tally

_NARROWEST_WITH_METRICS = 56
_MOST_PLOTTED = 8
"""How many items, and how many metrics, get a line of the plot unless more are asked for."""


def stats(
    path: Annotated[str, path_argument("PATH", "A checkpoint, or a run folder.")],
    depth: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Group by this many levels of names.")
    ] = None,
    by_leaf: Annotated[bool, typer.Option("--leaves", help="Show each leaf.")] = False,
    prefixes: Only = None,
    last: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Read only a run's newest steps.")
    ] = None,
    as_json: Json = False,
    trust: Trust = False,
) -> int:
    """Show norms and count NaNs, by step for a run. Exit 1 if a value is not finite."""
    from relume_tools._work.stats.checkpoint import Selection
    from relume_tools._work.stats.run import measure_run

    selection = Selection(prefixes or [], depth or 1)
    history = steps_in(path, last)
    if not history:
        if last is not None and Location(path).exists():
            raise typer.BadParameter(f"--last is for a run, and {path} has no steps")
        return _of_checkpoint(path, selection, by_leaf=by_leaf, as_json=as_json, trust=trust)
    if not (steps := current(history)):
        raise NotFoundError(f"{path} has no finished step; `relume ls` shows what it holds")
    warn_of_loose_files(path)
    course = measure_run(steps, selection, by_leaf=by_leaf, trust=trust, progress=terminal.progress)
    if prefixes:
        with relume.open(course.steps[-1].path if course.steps else path, trust=trust) as newest:
            only(newest.record.tree, prefixes)  # It refuses a prefix that names nothing.
    if as_json:
        terminal.print_json(_run_as_json(path, course, history))
    else:
        _print_steps(course)
        _print_plot(course, by_leaf=by_leaf, in_full=by_leaf or depth is not None)
        _print_verdict(path, course, history)
    return 1 if course.first_nan or course.first_inf or course.unreadable else 0


def _of_checkpoint(
    path: str, selection: "Selection", *, by_leaf: bool, as_json: bool, trust: bool
) -> int:
    from relume_tools._work.stats.checkpoint import bytes_to_measure, measure

    with relume.open(path, trust=trust) as checkpoint:
        record = checkpoint.record
        if selection.prefixes:
            only(record.tree, selection.prefixes)  # It refuses a prefix that names nothing.
        with terminal.progress("Measuring", bytes_to_measure(record, selection)) as advance:
            measures = measure(record, None, selection, advance)
    if as_json:
        terminal.print_json({"path": checkpoint.path, **_measures_as_json(measures)})
    else:
        terminal.say(f"{short_path(checkpoint.path)} ({checkpoint.format})", bold=True)
        _print_checkpoint(measures, by_leaf=by_leaf)
    return 1 if measures.with_nan or measures.with_inf else 0


def _tally_as_json(tally: "Tally") -> dict[str, Any]:
    return {
        "elements": tally.elements,
        "norm": tally.norm if tally.has_norm else None,
        "max_abs": tally.max_abs if tally.has_norm else None,
        "nan": tally.nan,
        "inf": tally.inf,
        "change": tally.change,
        "drift": tally.drift,
    }


def _measures_as_json(measures: "Measures") -> dict[str, Any]:
    def entries(tallies: "dict[str, Tally]") -> list[dict[str, Any]]:
        return [{"path": name, **_tally_as_json(tally)} for name, tally in tallies.items()]

    return {
        "nan": measures.total.nan,
        "inf": measures.total.inf,
        "nan_leaves": measures.with_nan,
        "inf_leaves": measures.with_inf,
        "nan_values": measures.plain_nans,
        "omitted": measures.omitted,
        "weights": _tally_as_json(measures.weights),
        "items": entries(measures.items),
        "leaves": entries(measures.leaves),
    }


def _run_as_json(path: str, course: "Course", history: Sequence[Step]) -> dict[str, Any]:
    nan, inf, jump = course.first_nan, course.first_inf, course.last_jump
    return {
        "path": str(Location(path)),
        "first_nan": nan and {"step": nan.step, "leaf": nan.measures.with_nan[0]},
        "first_inf": inf and {"step": inf.step, "leaf": inf.measures.with_inf[0]},
        "last_finite": course.last_finite,
        "last_jump": jump and asdict(jump),
        "abandoned": with_status(history, "abandoned"),
        "unreadable": [{"step": n, "problem": text} for n, text in course.unreadable.items()],
        "steps": [
            {"step": step.step, "path": step.path, "metrics": step.metrics}
            | _measures_as_json(step.measures)
            for step in course.steps
        ],
    }


def _number(value: float | None, digits: int = 4) -> str:
    return "-" if value is None else f"{value:.{digits}g}"


def _norm(tally: "Tally") -> str:
    return _number(tally.norm if tally.has_norm else None)


def _print_checkpoint(measures: "Measures", *, by_leaf: bool) -> None:
    rows = [["leaf" if by_leaf else "item", "count", "norm", "max abs", "nan", "inf"]]
    for name, tally in (measures.leaves if by_leaf else measures.items).items():
        largest = _number(tally.max_abs if tally.has_norm else None)
        counts = map(count, (tally.nan, tally.inf))
        rows.append([name, count(tally.elements), _norm(tally), largest, *counts])
    if len(rows) > 1:
        terminal.say()
        terminal.print_table(rows, "<>>>>>", header=True)
    terminal.say()
    for kind, names in (("NaN", measures.with_nan), ("An infinity", measures.with_inf)):
        if names:
            terminal.say(f"{kind} is in {plural(len(names), 'array')}: {listed(names)}.", fg="red")
    if not (measures.with_nan or measures.with_inf):
        terminal.say(_all_clear([measures]))
    _print_unmeasured(measures)


def _all_clear(measured: "list[Measures]") -> str:
    if not any(measures.total.elements for measures in measured):
        return "There are no floating-point arrays to measure."
    if any(measures.total.inf for measures in measured):
        return "No array holds a NaN. Only buffers and scalars hold an infinity."
    return "No array holds a NaN or an infinity."


def _print_unmeasured(measures: "Measures") -> None:
    if measures.plain_nans:
        terminal.say(f"Plain values that are NaN: {listed(measures.plain_nans)}.")
    if measures.omitted:
        terminal.say(f"Not measured: {plural(measures.omitted, 'omitted array')}.")


def _print_steps(course: "Course") -> None:
    rows = [["step", "weights", "drift", "nan", "inf", "metrics"]]
    for step in course.steps:
        weights, total = step.measures.weights, step.measures.total
        numbers = [_norm(weights), _number(weights.drift, 3), count(total.nan), count(total.inf)]
        rows.append([str(step.step), *numbers, metrics_text(step.metrics)])
    has_metrics = any(step.metrics for step in course.steps)
    if has_metrics and terminal.columns() >= _NARROWEST_WITH_METRICS:
        terminal.print_table(rows, ">>>>><", header=True)
    else:
        terminal.print_table([row[:-1] for row in rows], ">>>>>", header=True)


def _plotted(tally: "Tally | None", *, drift: bool = False) -> float | None:
    if tally is None or not tally.elements:
        return None
    if tally.nan or not tally.has_norm:
        return math.nan
    return tally.drift if drift else tally.norm


def _print_plot(course: "Course", *, by_leaf: bool, in_full: bool) -> None:
    steps = course.steps
    groups = [step.measures.leaves if by_leaf else step.measures.items for step in steps]
    items = list(dict.fromkeys(name for group in groups for name in group))
    metrics = list(dict.fromkeys(name for step in steps for name in step.metrics))
    series: dict[str, Series] = {}
    for name in metrics if in_full else metrics[:_MOST_PLOTTED]:
        series[name] = [step.metrics.get(name) for step in steps]
    series["weight drift"] = [_plotted(step.measures.weights, drift=True) for step in steps]
    if in_full or len(items) <= _MOST_PLOTTED:
        for name in items:
            series[f"{name} norm"] = [_plotted(group.get(name)) for group in groups]
    else:
        series["weight norm"] = [_plotted(step.measures.weights) for step in steps]
    print_plot(series, [step.step for step in steps])


def _print_first(kind: str, step: "MeasuredStep", names: list[str]) -> None:
    others = f" and {plural(len(names) - 1, 'more array')}" if len(names) > 1 else ""
    terminal.say(f"The first {kind} is at step {step.step}, in {names[0]}{others}.", fg="red")


def _print_verdict(path: str, course: "Course", history: Sequence[Step]) -> None:
    terminal.say()
    if nan := course.first_nan:
        _print_first("NaN", nan, nan.measures.with_nan)
    if inf := course.first_inf:
        _print_first("infinity", inf, inf.measures.with_inf)
    if (step := course.last_finite) is not None:
        terminal.say(f"Step {step} is the last before it. To go on from there:")
        terminal.print_command(f"relume rewind {shlex.quote(path)} {step}")
    if jump := course.last_jump:
        text = (
            f"The weights jump at step {jump.step}, by {jump.factor:.3g} times their usual drift."
        )
        if step is None or jump.before >= step:
            terminal.say(text, fg="yellow")
        else:
            terminal.say(f"{text} To go on from before that:", fg="yellow")
            terminal.print_command(f"relume rewind {shlex.quote(path)} {jump.before}")
    if course.steps and not (nan or inf):
        terminal.say(_all_clear([step.measures for step in course.steps]))
    if course.steps:
        _print_unmeasured(course.steps[-1].measures)
    for number, problem in course.unreadable.items():
        terminal.say(f"Step {number} cannot be read: {short_path(problem)}", fg="red")
    if abandoned := with_status(history, "abandoned"):
        terminal.say(f"Left out as abandoned: {steps_text(abandoned)}.")
