"""`relume clean`: a plain pickle of the weights that generation needs."""

import pickle
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume import Checkpoint, ContractError, ExistsError, Leaf
from relume.plugin import Location, materialise
from relume_tools import _terminal as terminal
from relume_tools._arrays import read
from relume_tools._files import keep_apart, stored_bytes
from relume_tools._inspect import describe
from relume_tools._trees import children, first_rank, flatten, leaves


def _print_keys(title: str, state: dict[Any, Any]) -> None:
    terminal.say(title, bold=True)
    rows = []
    for key in sorted(state, key=str):
        value = first_rank(state[key])
        text = describe(value)
        if children(value):
            text = f"{'dict' if isinstance(value, dict) else type(value).__name__}, {text}"
        rows.append(
            [f"  {key}", text + f", {terminal.size(stored_bytes(value))}" * bool(leaves(value))]
        )
    terminal.print_table(rows, "<<", last_needs=40)


def _is_present(value: Any) -> bool:
    parts = (part for _, part in flatten(value))
    return any(part is not None and not isinstance(part, dict | list | tuple) for part in parts)


def clean(checkpoint: Checkpoint, output: str, *, write: bool, keep_rng: bool) -> None:
    state, where = first_rank(checkpoint.record.tree), terminal.place(checkpoint.path)
    if not isinstance(state, dict):
        found = "an array" if isinstance(state, Leaf) else f"a {type(state).__name__}"
        raise ContractError(f"the top level of {where} should be a dict, and is {found}")
    _print_keys(f"Keys in {where}:", state)
    sources = [key for key in ("ema_trainable", "trainable") if _is_present(state.get(key))]
    if not sources:
        raise ContractError(f"{where} has no weights under 'ema_trainable' or 'trainable'")
    cleaned = {"ema_trainable": state[sources[0]]}
    cleaned |= {key: state[key] for key in ["non_trainable", *["rng"] * keep_rng] if key in state}
    if sources[0] == "trainable":
        terminal.say("There is no EMA, so 'ema_trainable' is taken from 'trainable'.")
    if keep_rng and "rng" not in state:
        terminal.complain("warning", f"{where} has no 'rng' to keep")
    _print_keys("Cleaned keys:", cleaned)
    if not write:
        terminal.say("Nothing was written (--no-write).")
        return
    keep_apart(output, checkpoint.path)
    if (location := Location(output)).names:
        raise ExistsError(f"{output} is a folder; give -o the path of a file")

    @cache
    def values(leaf: Leaf) -> NDArray[Any]:
        if leaf.omitted:
            raise ContractError(f"{leaf.path} was omitted from {where}, so it has no values")
        # A read-only array would come back from the pickle read-only.
        return np.require(read(leaf), requirements="W")

    plain = materialise(cleaned, lambda leaf: values(checkpoint.record.owner(leaf)))
    with location.staged(overwrite=True) as scratch, open(scratch, "wb") as file:
        pickle.dump(plain, file, protocol=5)
    terminal.say(f"Wrote {output}: {terminal.size(location.size() or 0)}.")
