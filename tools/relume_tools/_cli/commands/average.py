"""`relume average`: writes the mean of several steps' weights."""

import re
from contextlib import ExitStack
from typing import Annotated

import typer

import relume
from relume_tools._cli import terminal
from relume_tools._cli.options import (
    Destination,
    Dtype,
    Format,
    Json,
    Only,
    Overwrite,
    RunFolder,
    Trust,
)
from relume_tools._cli.writing import announce, files_to_carry
from relume_tools._state.files import write
from relume_tools._state.runs import warn_of_loose_files
from relume_tools._state.wording import listed, plural, steps_text


def average(
    run: RunFolder,
    destination: Destination,
    last: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Average the newest N steps.")
    ] = None,
    steps: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="Average these steps.")
    ] = None,
    prefixes: Only = None,
    format: Format = None,
    dtype: Dtype = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    trust: Trust = False,
) -> None:
    """Write the mean of the weights of several steps, under their own paths."""
    from relume_tools._work import average as work

    if (last is None) == (steps is None):
        raise typer.BadParameter("give either --last or --steps")
    chosen = work.choose_steps(run, last=last, numbers=_parsed_steps(steps))
    work.keep_out_of_run(destination, run, format)
    warn_of_loose_files(run)
    numbers = [step.step for step in chosen]
    with ExitStack() as stack:
        opened = [stack.enter_context(relume.open(step.path, trust=trust)) for step in chosen]
        trees = {number: one.record.tree for number, one in zip(numbers, opened, strict=True)}
        mean = work.average(trees, dtype=dtype, prefixes=prefixes)
        written = write(
            destination,
            mean.tree,
            format=format,
            overwrite=overwrite,
            metadata={"averaged_steps": numbers},
            files=files_to_carry(opened[-1], destination, format),
            progress=terminal.progress,
        )
    if as_json:
        names = ("averaged", "from_newest", "omitted", "left_out")
        report = {"path": written.path, "steps": numbers, "bytes": written.nbytes}
        terminal.print_json(report | {name: getattr(mean, name) for name in names})
        return
    terminal.say(f"Averaged {plural(len(mean.averaged), 'array')} over {steps_text(numbers)}.")
    if mean.from_newest:
        terminal.say(f"Taken from step {numbers[-1]}: {listed(mean.from_newest)}.")
    if mean.omitted:
        terminal.say(f"Still omitted: {plural(len(mean.omitted), 'frozen array')}.")
    if mean.left_out:
        terminal.say(f"Left out as training state: {listed(mean.left_out)}.")
    announce(written)


def _parsed_steps(text: str | None) -> list[int] | None:
    if text is None:
        return None
    if not re.fullmatch(r"\d+(, ?\d+)*", text):
        raise typer.BadParameter(f"{text!r} is not a list of steps, such as 100,200")
    return [int(number) for number in text.split(",")]
