"""Snapshots of the generators that decide a data order, so that a trainer's epoch can be replayed.

A snapshot is a tree that a state may hold. Unlike `relume.RNG`, it is of an earlier moment.
"""

import random
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

Draws = dict[str, Any]
Generators = Mapping[str, Any]


def is_generator(value: object) -> bool:
    kinds: tuple[type, ...] = (np.random.Generator, np.random.RandomState, random.Random)
    if torch := sys.modules.get("torch"):
        kinds += (torch.Generator,)
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def generators_among(parts: Mapping[str, Any]) -> dict[str, Any]:
    return {name: part for name, part in parts.items() if is_generator(part)}


def take_draws(generators: Generators | None = None) -> Draws:
    """Give the states of generators: by default the global ones of Python, NumPy and CPU torch."""
    generators = _global() if generators is None else generators
    return {name: _state_of(generator) for name, generator in generators.items()}


def set_draws(draws: Draws, generators: Generators | None = None) -> None:
    generators = _global() if generators is None else generators
    for name in draws.keys() & generators.keys():
        _set_state(generators[name], draws[name])


def differing(first: Draws, second: Draws) -> set[str]:
    """Name the generators that are not in the same state in both."""
    return {name for name in first.keys() & second.keys() if not _same(first[name], second[name])}


def _global() -> Generators:
    generators = {"python": random, "numpy": np.random}
    if torch := sys.modules.get("torch"):
        return generators | {"torch": torch.default_generator}
    return generators


def _state_of(generator: Any) -> Any:
    if generator is random or isinstance(generator, random.Random):
        version, words, gaussian = generator.getstate()
        return {"version": version, "words": np.array(words, np.uint32), "gaussian": gaussian}
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state().numpy()


def _set_state(generator: Any, state: Any) -> None:
    if generator is random or isinstance(generator, random.Random):
        generator.setstate((state["version"], tuple(state["words"].tolist()), state["gaussian"]))
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(sys.modules["torch"].tensor(state, device="cpu"))


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return all(_same(part, second[key]) for key, part in first.items())
    return bool(np.array_equal(first, second))
