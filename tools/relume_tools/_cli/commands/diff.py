"""`relume diff`: compares two checkpoints."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

import relume
from relume_tools._cli import terminal
from relume_tools._cli.options import CHECKPOINT_HELP, Json, Trust, checked_number, path_argument
from relume_tools._state.wording import count, listed, plural, short_path

if TYPE_CHECKING:
    from relume_tools._work.diff.compare import Comparison, Difference


def _tolerance(*names: str, help: str) -> Any:
    return typer.Option(*names, metavar="X", callback=checked_number, help=help)


def diff(
    a: Annotated[str, path_argument("A", CHECKPOINT_HELP)],
    b: Annotated[str, path_argument("B", "Another.")],
    atol: Annotated[
        float | None, _tolerance("--atol", "--tolerance", help="Allow this absolute difference.")
    ] = None,
    rtol: Annotated[
        float | None, _tolerance("--rtol", help="Allow this fraction of the larger value.")
    ] = None,
    ignore_dtype: Annotated[
        bool, typer.Option("--ignore-dtype", help="Compare values alone, as after --dtype.")
    ] = False,
    as_json: Json = False,
    trust: Trust = False,
) -> int:
    """Compare structure and values. Exit 1 if they differ."""
    from relume_tools._work.diff.compare import compare

    with relume.open(a, trust=trust) as first, relume.open(b, trust=trust) as second:
        comparison = compare(
            first.record,
            second.record,
            atol=atol,
            rtol=rtol,
            ignore_dtype=ignore_dtype,
            progress=terminal.progress,
        )
        names = sorted({*first.files, *second.files})
        if differing := [name for name in names if first.files.get(name) != second.files.get(name)]:
            text = f"attached files differ, and do not count: {listed(differing)}"
            terminal.complain("warning", text)
    if as_json:
        _print_json(comparison, first.path, second.path)
    else:
        _print_text(comparison, first.path, second.path)
    return 1 if comparison.differences else 0


def _print_json(comparison: "Comparison", a: str, b: str) -> None:
    entries = [
        {name: value for name, value in asdict(difference).items() if value is not None}
        for difference in comparison.differences
    ]
    terminal.print_json(
        {
            "a": a,
            "b": b,
            "same": not comparison.differences,
            "max_abs": comparison.max_abs,
            "max_rel": comparison.max_rel,
            "differences": entries,
        }
    )


def _print_text(comparison: "Comparison", a: str, b: str) -> None:
    terminal.say(f"A: {short_path(a)}")
    terminal.say(f"B: {short_path(b)}")
    if comparison.differences:
        _print_tables(comparison.differences)
        verdict = plural(len(comparison.differences), "difference")
    elif comparison.max_abs > 0:
        verdict = "No differences beyond the tolerance"
    else:
        verdict = "No differences"
    terminal.say(f"{verdict}; {plural(comparison.paths_in_common, 'path')} in common.", bold=True)
    if comparison.max_abs:
        terminal.say(
            f"Largest difference in arrays: {comparison.max_abs:.3g} absolute, "
            f"{comparison.max_rel:.3g} relative."
        )


def _print_tables(differences: "list[Difference]") -> None:
    """Print a table of the arrays whose values differ, after one of all other differences."""
    arrays = [one for one in differences if one.elements is not None]
    others = [one for one in differences if one.elements is None]
    if others:
        terminal.say()
        terminal.print_table([[one.path, str(one)] for one in others], "<<", last_needs=40)
    if arrays:
        rows = [["array", "differing", "max abs", "max rel"]]
        for one in arrays:
            share = f"{count(one.differing or 0)} of {count(one.elements or 0)}"
            rows.append([one.path, share, f"{one.max_abs:.3g}", f"{one.max_rel:.3g}"])
        terminal.say()
        terminal.print_table(rows, "<>>>", header=True)
    terminal.say()
