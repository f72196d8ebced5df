"""Clauses on optimizers whose target is not as they were saved."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import relume
from relume.plugin import Branch, Stage, capture, describe
from relume_conformance._clauses.arrays import checkpoint_of
from relume_conformance._clauses.models import NAMES, Weights, leaves_of, new_weights, weights_of
from relume_conformance._clauses.training import (
    MID_WINDOW,
    Run,
    State,
    begin,
    ending,
    finish,
    other,
    train,
)
from relume_conformance._harness.compare import require, same, unless_told
from relume_conformance._harness.trial import Trial

_FRESH, _TRAINED = Run(1, 0), Run(1, 4)
_RATE = 0.05
_NO_OPTIMIZER = "since the kit's optimizer has neither the stage OPTIMIZER nor the role slot"


def _is_optimizer(value: object) -> bool:
    described = describe(value)
    return isinstance(described, Branch) and described.stage is Stage.OPTIMIZER


def _optimizer_in(tree: Any) -> Any:
    """Find the library's own optimizer among all that a kit makes for training."""
    if _is_optimizer(tree):
        return tree
    if isinstance(tree, dict | list | tuple):
        parts = tree.values() if isinstance(tree, dict) else tree
    else:
        parts = getattr(tree, "__dict__", {}).values()
    shallow = [part for part in parts if _is_optimizer(part) or type(part) in (dict, list, tuple)]
    return next((found for found in map(_optimizer_in, shallow) if found is not None), None)


def _options(kit: Any, optimizer: object) -> Iterator[tuple[str, Any]]:
    """Give another value for each number or flag that the constructor sets as an attribute."""
    native = type(kit.array(np.zeros((), np.float32), 0))
    for name in inspect.signature(type(optimizer)).parameters:
        value: Any = getattr(optimizer, name, None)
        if isinstance(value, native):
            value = kit.values(value).tolist()
        if type(value) is bool:
            yield name, not value
        elif type(value) is float:
            yield name, value / 2 + 0.01
        elif type(value) in (list, tuple) and {*map(type, value)} == {float}:
            yield name, type(value)(part / 2 + 0.01 for part in value)


def _relatives(optimizer: object) -> Iterator[type]:
    """Give the library's other optimizers that are built alike, as AdamW is to Adam."""
    own = type(optimizer)
    base = own.__bases__[0]
    for kind in [*own.__subclasses__(), base, *type.__subclasses__(base)]:
        with suppress(Exception):
            twin = copy(optimizer)
            twin.__class__ = kind
            is_public = kind.__name__ != own.__name__ and not kind.__name__.startswith("_")
            if is_public and _is_optimizer(twin):
                yield kind


def _library_classes(optimizer: object) -> list[type]:
    """Give the other public optimizers of the module that this one's class is from."""
    module = inspect.getmodule(type(optimizer))
    [*_, base, _] = type(optimizer).__mro__
    kinds = [kind for name, kind in inspect.getmembers(module, inspect.isclass) if name[0] != "_"]
    return [kind for kind in kinds if issubclass(kind, base) and kind is not type(optimizer)]


def _becomes(kind: type, state: State) -> State:
    """Turn the optimizer into a new one of another class, wherever the kit keeps it."""
    optimizer = _optimizer_in(state["optimizer"])
    optimizer.__class__, optimizer.__dict__ = kind, vars(kind(_RATE))
    return state


def _trained_with(kit: Any, change: Callable[[State], State]) -> State | None:
    """Give a run with a changed optimizer, if the kit can train with that."""
    with suppress(Exception):
        return train(kit, change(begin(kit, _FRESH)), MID_WINDOW.steps)
    return None


def other_optimizers(trial: Trial) -> None:
    def exact_or_told(target: State, what: str) -> None:
        if resumed := unless_told(lambda: relume.restore(path, target)):
            same(expected, finish(kit, resumed), f"with no word of {what}, the later weights")

    def option(case: tuple[str, Any]) -> None:
        target = other(kit, MID_WINDOW)
        with suppress(AttributeError, TypeError):  # Such as a rate that a schedule sets.
            setattr(_optimizer_in(target["optimizer"]), *case)
        exact_or_told(target, f"another {case[0]}")

    def relative(kind: type) -> None:
        target = other(kit, MID_WINDOW)
        _optimizer_in(target["optimizer"]).__class__ = kind
        require(
            not unless_told(lambda: relume.restore(path, target)),
            f"the state of a {type(own).__name__} loads into a {kind.__name__} without a word; "
            "call require_same_class",
        )

    def continues(change: Callable[[State], State]) -> bool:
        """Another class has other slots, which a save must keep too. Say whether it was shown."""
        state = _trained_with(kit, change)
        if not state or not (path := unless_told(lambda: checkpoint_of(trial, state))):
            return False
        expected = finish(kit, state)
        if resumed := unless_told(lambda: relume.restore(path, change(other(kit, _FRESH)))):
            same(expected, finish(kit, resumed), "with that optimizer on both sides, the weights")
        return resumed is not None

    def from_the_kit(index: int) -> None:
        def change(state: State) -> State:
            return state | {"optimizer": kit.other_optimizers(state["model"])[index]}

        exact_or_told(change(other(kit, MID_WINDOW)), f"the kit's other optimizer {index}")
        continues(change)

    def from_the_library(kind: type) -> None:
        if continues(partial(_becomes, kind)):
            covered.append(kind.__name__)

    kit = trial.subject.kit
    state = begin(kit, MID_WINDOW)
    relume.save(path := trial.lasting_path(), state)
    expected = ending(trial.subject, MID_WINDOW)
    own = _optimizer_in(other(kit, MID_WINDOW)["optimizer"])
    options = [] if own is None else [*_options(kit, own)][: trial.examples // 2]
    relatives = [] if own is None else [*_relatives(own)][:2]
    trial.each(options, option)
    trial.each(relatives, relative)
    covered = [name for name, _ in options] + [kind.__name__ for kind in relatives]
    if hasattr(kit, "other_optimizers"):
        count = len(kit.other_optimizers(state["model"]))
        trial.each(range(count), from_the_kit)
        covered.append(f"{count} of the kit's")
    else:
        trial.each([] if own is None else _library_classes(own)[: trial.examples], from_the_library)
        trial.not_shown.append(
            "optimizers as the library makes them; add other_optimizers to the kit"
        )
    trial.note = ", ".join(dict.fromkeys(covered))


def _has_slots(state: State) -> bool:
    """Say whether the kit's optimizer is one object of any stage, whose arrays are called slots."""
    leaves = capture(state).record.stored
    is_one_object = isinstance(describe(state["optimizer"]), Branch)
    return is_one_object and any(leaf.role == "slot" for leaf in leaves)


class _Trained:
    """A model and its library's optimizer, saved after two updates, and where each part went."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._kit = trial, trial.subject.kit
        state = self._bare(begin(self._kit, _TRAINED))
        self.weights, self.path = weights_of(self._kit, state["model"]), trial.lasting_path()
        relume.save(self.path, state)
        self.ids = {
            name: found[0].path for name, found in leaves_of(self.path, self.weights).items()
        }
        self.slots = _slots(self.path, NAMES)

    @staticmethod
    def _bare(state: State) -> State:
        optimizer = _optimizer_in(state["optimizer"])
        if optimizer is None and _has_slots(state):
            optimizer = state["optimizer"]
        return {"model": state["model"]} | ({} if optimizer is None else {"optimizer": optimizer})

    def target(self, weights: Weights) -> State:
        model = self._kit.model(weights, ())
        return self._bare({"model": model, "optimizer": self._kit.optimizer(model)})

    def trained_target(self) -> State:
        return self._bare(other(self._kit, _TRAINED, 2))

    def require_followed(
        self,
        make_target: Callable[[], State],
        weights: Weights,
        slots: dict[str, list[NDArray[Any]]],
        **options: Any,
    ) -> None:
        """Require these weights. The optimizer must have these slots, unless the user is told."""
        alone = relume.restore(self.path, {"model": make_target()["model"]}, **options)
        same(dict(sorted(weights.items())), weights_of(self._kit, alone["model"]), "the weights")
        if not all(self.slots.values()):
            self._trial.not_shown = [f"slots, {_NO_OPTIMIZER}, or names no parameter"]
        elif restored := unless_told(lambda: relume.restore(self.path, make_target(), **options)):
            same(slots, _slots(checkpoint_of(self._trial, restored), slots), "the slots")
        else:
            self._trial.note = "some were refused, or warned of"


def _slots(path: Path, names: Iterable[str]) -> dict[str, list[NDArray[Any]]]:
    """Give the optimizer's arrays that have each parameter's name in their path."""
    with relume.open(path) as checkpoint:
        own = sorted(leaf for leaf in checkpoint.leaves if leaf.startswith("optimizer/"))
        return {name: [checkpoint.read(leaf) for leaf in own if name in leaf] for name in names}


def renaming(trial: Trial) -> None:
    def check(case: tuple[dict[str, str], bool]) -> None:
        was, has_trained = case
        sources = {saved.ids[old].replace(old, new): saved.ids[old] for new, old in was.items()}
        saved.require_followed(
            saved.trained_target if has_trained else lambda: saved.target(new_weights(5, was)),
            {new: saved.weights[old] for new, old in was.items()},
            {new: saved.slots[old] for new, old in was.items()},
            sources=sources,
        )

    saved = _Trained(trial)
    if not all(name in path for name, path in saved.ids.items()):
        trial.not_shown.append(
            "renaming, since the IDs do not hold the names that the kit is given"
        )
        return
    rotated = {"first": "second", "second": "third", "third": "first"}
    one_is_new = {"first": "first", "middle": "second", "third": "third"}
    trial.each([(rotated, False), (rotated, True), (one_is_new, False)], check)


def reshaping(trial: Trial) -> None:
    def changed(change: Callable[[NDArray[Any]], NDArray[Any]]) -> dict[str, list[NDArray[Any]]]:
        shape = saved.weights["third"].shape
        own = [change(slot) if slot.shape == shape else slot for slot in saved.slots["third"]]
        return saved.slots | {"third": own}

    def grows() -> None:
        larger = new_weights(5) | {"third": np.full((5, 6), 0.5, np.float32)}
        grown = larger["third"].copy()
        grown[:4, :4] = saved.weights["third"]
        saved.require_followed(
            lambda: saved.target(larger),
            saved.weights | {"third": grown},
            changed(lambda slot: np.pad(slot, ((0, 1), (0, 2)))),
            grow=[saved.ids["third"]],
        )

    def turns() -> None:
        saved.require_followed(
            saved.trained_target,
            saved.weights | {"third": saved.weights["third"].T},
            changed(np.transpose),
            sources={saved.ids["third"]: relume.Source(saved.ids["third"]).T},
        )

    saved = _Trained(trial)
    trial.once(grows)
    trial.once(turns)
