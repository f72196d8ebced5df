"""Clauses on a framework's models: which parameters train, and which are one."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
from hypothesis import strategies as st
from numpy.typing import NDArray

import relume
from relume_conformance import strategies
from relume_conformance._clauses.arrays import checkpoint_of
from relume_conformance._harness.compare import refused, require, same
from relume_conformance._harness.trial import Trial

Weights = dict[str, NDArray[Any]]
NAMES = ("first", "second", "third")
WIDTH = 4


def new_weights(seed: int, names: Iterable[str] = NAMES) -> Weights:
    """Give values that follow from the seed and the name, whatever the order."""
    generators = {name: np.random.default_rng([seed, crc32(name.encode())]) for name in names}
    return {name: g.normal(0, 0.7, (WIDTH, WIDTH)).astype("f4") for name, g in generators.items()}


def weights_of(kit: Any, model: object) -> Weights:
    return {name: np.array(values) for name, values in sorted(kit.weights(model).items())}


def leaves_of(path: Path, weights: Weights) -> dict[str, list[relume.Leaf]]:
    """Find the leaves that hold each parameter by their values, since IDs are the framework's."""
    by_values: dict[bytes, list[relume.Leaf]] = {}
    with relume.open(path) as checkpoint:
        for name, leaf in checkpoint.leaves.items():
            by_values.setdefault(checkpoint.read(name).tobytes(), []).append(leaf)
    found = {name: by_values.get(values.tobytes(), []) for name, values in weights.items()}
    missing = [name for name in found if not found[name]]
    require(not missing, f"no saved leaf has the values of the parameters {missing[:5]}")
    return found


def _model(kit: Any, seed: int, mask: dict[str, bool]) -> Any:
    return kit.model(new_weights(seed), [name for name in mask if not mask[name]])


def trainable_ids(trial: Trial) -> None:
    def check(case: tuple[int, dict[str, bool], dict[str, bool]]) -> None:
        seed, before, now = case
        path = checkpoint_of(trial, {"model": _model(kit, seed, before)})
        leaves = {name: found[0] for name, found in leaves_of(path, new_weights(seed)).items()}
        flags = {name: leaf.trainable for name, leaf in leaves.items()}
        same(before if knows else dict.fromkeys(NAMES), flags, "what the checkpoint says trains")
        roles = {name: leaf.role for name, leaf in leaves.items() if leaf.trainable}
        same(dict.fromkeys(roles, "parameter"), roles, "the role of what trains")
        target = _model(kit, seed + 1, now)
        changed = [leaves[name].path for name in NAMES if knows and before[name] != now[name]]
        if changed:
            with refused(relume.ContractError, "a change in what trains", *changed):
                relume.restore(path, {"model": target})
        restored = relume.restore(path, {"model": target}, check_trainable=not changed)
        same(new_weights(seed), weights_of(kit, restored["model"]), "the restored weights")
        if not changed:
            again = leaves_of(checkpoint_of(trial, restored), new_weights(seed))
            same(
                flags, {name: again[name][0].trainable for name in NAMES}, "what trains afterwards"
            )

    kit, knows = trial.subject.kit, trial.subject.declares("trainable")
    if not knows:
        trial.undeclared = "trainable"
    frozen = [{name: name != one for name in NAMES} for one in NAMES]
    cases = st.tuples(st.integers(0, 2**30), strategies.masks(NAMES), strategies.masks(NAMES))
    trial.for_all(cases, check, always=[(0, frozen[0], now) for now in frozen[:2]], cost=2)


def ties(trial: Trial) -> None:
    def weights_for(seed: int, pair: tuple[str, str] | None) -> Weights:
        weights = new_weights(seed)
        if pair:
            weights[pair[1]] = weights[pair[0]]
        return weights

    def model(seed: int, pair: tuple[str, str] | None) -> Any:
        return kit.model(weights_for(seed, pair), ())

    def check(pair: tuple[str, str]) -> None:
        weights = weights_for(0, pair)
        path = checkpoint_of(trial, {"model": model(0, pair)})
        leaves = leaves_of(path, weights)[pair[0]]
        stored = [leaf for leaf in leaves if leaf.tied_to is None]
        target = relume.restore(path, {"model": model(1, pair)})["model"]
        same(weights, weights_of(kit, target), "the restored weights")
        if not trial.subject.declares("ties"):
            require(stored == leaves, "it ties arrays, and does not declare ties")
            return
        require(len(stored) == 1, f"a shared parameter was stored as each of {stored}")
        again = leaves_of(checkpoint_of(trial, {"model": target}), weights)[pair[0]]
        require(sum(leaf.tied_to is None for leaf in again) == 1, "the restore undid the tie")
        loose = relume.restore(path, {"model": model(1, None)})["model"]
        same(weights, weights_of(kit, loose), "tied weights in an untied model")
        with refused(relume.ContractError, "restoring two values into one tied parameter"):
            relume.restore(checkpoint_of(trial, {"model": model(2, None)}), {"model": target})

    kit = trial.subject.kit
    if not trial.subject.declares("ties"):
        trial.undeclared = "ties"
    trial.each([("first", "third"), ("second", "third")], check)
