"""Puts nameless leaves in the places of a target, in the order in which Equinox wrote them."""

import warnings
from typing import Any

import jax
import numpy as np

from relume import Build, ContractError, InexactWarning
from relume.plugin import Array, Box, describe

_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, np.ndarray)
_NUMBERS = (np.generic, bool, int, float, complex)


def arranged_as(target: object, saved: list[Any], where: object) -> Any:
    """Give a tree like the target, with the saved leaves in place of its arrays and numbers."""
    places, structure = jax.tree.flatten(target)
    count = sum(isinstance(place, _ARRAYS + _NUMBERS) for place in places)
    if count != len(saved):
        raise ContractError(
            f"{where} holds {len(saved)} arrays and numbers with no names, and the target has "
            f"{count}; pass the very tree that was saved, or pass sources= with their numbers"
        )
    warnings.warn(
        f"{where} names no leaves, so they are bound by position", InexactWarning, stacklevel=2
    )
    values = iter(saved)

    def fill(place: object) -> object:
        if isinstance(place, _NUMBERS):
            return _number(next(values), place)
        if isinstance(place, _ARRAYS):
            return next(values)
        # Functions and text were never written. Whatever has state must show as missing.
        return None if isinstance(place, Build) or describe(place) else place

    return jax.tree.unflatten(structure, map(fill, places))


def _number(saved: Any, like: object) -> Any:
    if not isinstance(saved, Array) or saved.shape:
        return saved
    value = saved.get(Box.whole(()))[()]
    return value if isinstance(like, np.generic) else value.item()
