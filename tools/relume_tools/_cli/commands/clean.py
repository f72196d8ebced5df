"""`relume clean`: writes a plain pickle of the weights that generation needs."""

from typing import Annotated, Any

import typer

import relume
from relume_tools._cli import terminal
from relume_tools._cli.options import CHECKPOINT_HELP, Trust, path_argument, path_option
from relume_tools._state.files import warn_of_files_left
from relume_tools._state.sizes import stored_bytes
from relume_tools._state.trees import children, first_rank, leaves
from relume_tools._state.wording import describe, short_path, size


def clean(
    checkpoint: Annotated[
        str, path_argument("CHECKPOINT", CHECKPOINT_HELP)
    ] = "weights/checkpoint.pkl",
    output: Annotated[
        str, path_option("-o", "--output", "--out", help="The pickle to write.")
    ] = "weights/gen_state.pkl",
    no_write: Annotated[bool, typer.Option("--no-write", help="Only print the keys.")] = False,
    keep_rng: Annotated[bool, typer.Option("--keep-rng", help="Keep 'rng' too.")] = False,
    trust: Trust = False,
) -> None:
    """Write a plain pickle of 'ema_trainable' and 'non_trainable'."""
    from relume_tools._work.clean import cleaned, top_level, weights_key, write_pickle

    with relume.open(checkpoint, trust=trust) as opened:
        where = short_path(opened.path)
        state = top_level(opened)
        _print_keys(f"Keys in {where}:", state)
        source = weights_key(opened)
        kept = cleaned(state, weights=source, keep_rng=keep_rng)
        if source == "trainable":
            terminal.say("There is no EMA, so 'ema_trainable' is taken from 'trainable'.")
        if keep_rng and "rng" not in state:
            terminal.complain("warning", f"{where} has no 'rng' to keep")
        _print_keys("Cleaned keys:", kept)
        warn_of_files_left(opened)
        if no_write:
            terminal.say("Nothing was written (--no-write).")
            return
        nbytes = write_pickle(opened, kept, output)
        terminal.say(f"Wrote {output}: {size(nbytes)}.")


def _print_keys(title: str, state: dict[Any, Any]) -> None:
    terminal.say(title, bold=True)
    rows = [[f"  {key}", _summary(first_rank(state[key]))] for key in sorted(state, key=str)]
    terminal.print_table(rows, "<<", last_needs=40)


def _summary(value: Any) -> str:
    parts = []
    if children(value):
        parts.append("dict" if isinstance(value, dict) else type(value).__name__)
    parts.append(describe(value))
    if leaves(value):
        parts.append(size(stored_bytes(value)))
    return ", ".join(parts)
