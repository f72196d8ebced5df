"""Makes a plain pickle of the weights that generation needs."""

import pickle
from functools import cache
from typing import Any

import numpy as np

from relume import Checkpoint, ContractError, ExistsError, Leaf
from relume.plugin import Location, materialise
from relume_tools._state.arrays import read
from relume_tools._state.files import keep_apart
from relume_tools._state.trees import first_rank, flatten
from relume_tools._state.wording import short_path


def top_level(checkpoint: Checkpoint) -> dict[Any, Any]:
    state = first_rank(checkpoint.record.tree)
    if not isinstance(state, dict):
        where = short_path(checkpoint.path)
        found = "an array" if isinstance(state, Leaf) else f"a {type(state).__name__}"
        raise ContractError(f"the top level of {where} should be a dict, and is {found}")
    return state


def weights_key(checkpoint: Checkpoint) -> str:
    """Give the key of the EMA, or of the weights themselves if there is no EMA."""
    state = top_level(checkpoint)
    for key in ("ema_trainable", "trainable"):
        if _holds_values(state.get(key)):
            return key
    where = short_path(checkpoint.path)
    raise ContractError(f"{where} has no weights under 'ema_trainable' or 'trainable'")


def _holds_values(node: Any) -> bool:
    """Say whether there is more here than None and empty containers."""
    values = (value for _, value in flatten(node))
    return any(value is not None and not isinstance(value, dict | list | tuple) for value in values)


def cleaned(state: dict[Any, Any], *, weights: str, keep_rng: bool) -> dict[str, Any]:
    """Give what the pickle is to hold, with the item `weights` as its EMA."""
    kept = {"ema_trainable": state[weights]}
    if "non_trainable" in state:
        kept["non_trainable"] = state["non_trainable"]
    if keep_rng and "rng" in state:
        kept["rng"] = state["rng"]
    return kept


def write_pickle(checkpoint: Checkpoint, kept: dict[str, Any], output: str) -> int:
    """Pickle a part of a checkpoint as NumPy arrays, and give the size of the file."""
    where = short_path(checkpoint.path)
    keep_apart(output, checkpoint.path)
    location = Location(output)
    if location.names:
        raise ExistsError(f"{output} is a folder; give -o the path of a file")

    @cache
    def values(leaf: Leaf) -> Any:
        if leaf.omitted:
            raise ContractError(f"{leaf.path} was omitted from {where}, so it has no values")
        # A read-only array would come back from the pickle read-only.
        return leaf.unpack(np.require(read(leaf), requirements="W"))

    # Tied leaves have one owner, so they become one array.
    plain = materialise(kept, lambda leaf: values(checkpoint.record.owner(leaf)))
    with location.staged(overwrite=True) as scratch, open(scratch, "wb") as file:
        pickle.dump(plain, file, protocol=5)
    return location.size() or 0
