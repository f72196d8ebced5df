"""Clauses that judge by the live objects, since a save shows only what the backend sees."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import relume
from relume_conformance._clauses.arrays import checkpoint_of
from relume_conformance._clauses.models import leaves_of, new_weights, weights_of
from relume_conformance._clauses.training import MID_WINDOW, Run, State, begin, finish, other, train
from relume_conformance._harness.compare import require, same, unless_told
from relume_conformance._harness.live import Survey, agreeing, arrays_in, require_alike, survey
from relume_conformance._harness.trial import Trial
from relume_conformance._inputs.samples import noise


def live_objects(trial: Trial) -> None:
    def look(state: State) -> Survey:
        return survey(kit, {"model": state["model"], "optimizer": state["optimizer"]})

    def unbroken(run: Run, then: Callable[[State], object]) -> tuple[Survey, Survey]:
        state = begin(kit, run)
        at_save = look(state)
        then(state)
        finish(kit, state)
        return at_save, look(state)

    def check(case: tuple[Run, int]) -> None:
        run, steps_of_target = case
        path, start = trial.path(), look(begin(kit, run._replace(steps=0)))
        at_save, end = unbroken(run, lambda state: relume.save(path, state))
        twin_at_save, twin_end = unbroken(run, lambda state: None)
        resumed = relume.restore(path, other(kit, run, steps_of_target))
        saved_arrays = arrays_in(at_save) & agreeing(at_save, twin_at_save)
        require_alike(at_save, look(resumed), saved_arrays, "after a restore")
        finish(kit, resumed)
        # A number is state if training changes it, and a private one may count anything.
        numbers = {
            name for name, seen in end.items() if seen.kind == "number" and not seen.is_private
        }
        numbers -= agreeing(start, end)
        state = (arrays_in(end) | numbers) & agreeing(end, twin_end)
        require_alike(end, look(resumed), state, "two windows after a restore")
        trial.note = f"{len(state)} arrays and numbers"

    def in_place() -> None:
        state = begin(kit, Run(1, 0))
        model, expected = state["model"], finish(kit, state)
        if state["model"] is model:
            target = other(kit, MID_WINDOW)["model"]
            relume.restore(checkpoint_of(trial, {"model": model}), {"model": target})
            same(expected, weights_of(kit, target), "the weights of the target's own model")

    kit = trial.subject.kit
    trial.once(in_place)
    trial.each([(MID_WINDOW, 0), (Run(1, 2), 5)], check)


def _attributes_are_items(kit: Any) -> bool:
    """Say whether the kit's models are dicts that take attributes as items, as MLX's are."""
    model = kit.model(new_weights(0), ())
    with suppress(AttributeError, TypeError):
        if issubclass(type(model), dict):
            model.child = kit.model(new_weights(1), ())
            return "child" in model
    return False


def _nested(kit: Any, seed: int) -> Any:
    """Give such a model, with models, lists and a buffer set on it."""

    def model(number: int, frozen: tuple[str, ...] = ()) -> Any:
        return kit.model(new_weights(100 * seed + number), frozen)

    root = model(0)
    root.child = model(1, ("second",))
    root.child.child = model(2)
    root.blocks = [model(3 + index) for index in range(12)]
    root.heads = {"left": [model(20)], "right": kit.array(noise(seed, (2,)), 0)}
    root.child._table = kit.array(noise(seed + 2, (3,)), 0)
    root.child.running_mean = kit.array(noise(seed + 4, (3,)), 0)
    return root


def _nested_run(kit: Any, seed: int) -> State:
    """Give such a model with its optimizer, which has made an update only for seed 0."""
    kit.seed(seed)
    model = _nested(kit, seed)
    state = {"model": model, "optimizer": kit.optimizer(model), "step": 0}
    return train(kit, state, 0 if seed else 2)


def _can_train_nested(kit: Any) -> bool:
    try:
        _nested_run(kit, 0)
    except Exception:
        return False
    return True


def nesting(trial: Trial) -> None:
    def comes_back(make: Callable[[int], Any], *, may_refuse: bool = True) -> None:
        def save_and_restore() -> Any:
            return relume.restore(checkpoint_of(trial, {"model": make(0)}), {"model": make(1)})

        expected, twin, target = (survey(kit, {"model": make(seed)}) for seed in (0, 0, 1))
        paths = arrays_in(expected) & agreeing(expected, twin)
        require(paths - agreeing(expected, target), "the kit's structure ignores the seed")
        if restored := unless_told(save_and_restore) if may_refuse else save_and_restore():
            found = survey(kit, restored)
            require_alike(expected, found, paths, "after a restore")
            counts.append(len(paths))
            # What was right before the restore must still be, such as the class of each module.
            unchanged = {path for path in agreeing(expected, target) if "._" not in path}
            require_alike(expected, found, unchanged, "after a restore")
        else:
            trial.not_shown.append("a structure that was refused, or warned of")

    def from_the_kit(index: int) -> None:
        comes_back(lambda seed: kit.structures(seed)[index], may_refuse=False)

    def trains_on() -> None:
        state = _nested_run(kit, 0) | {"rng": relume.RNG()}
        path, target = checkpoint_of(trial, state), {"rng": relume.RNG()}
        expected = survey(kit, {"model": train(kit, state, 2)["model"]})
        if resumed := unless_told(lambda: relume.restore(path, _nested_run(kit, 1) | target)):
            found = survey(kit, {"model": train(kit, resumed, 2)["model"]})
            require_alike(expected, found, arrays_in(expected), "a window after a restore")

    def knows_what_trains() -> None:
        path = checkpoint_of(trial, {"model": _nested(kit, 0)})
        for number in (1, 2, 14, 20):
            leaves = leaves_of(path, new_weights(number))
            expected = {name: (number, name) != (1, "second") for name in leaves}
            found = {name: own[0].trainable for name, own in leaves.items()}
            same(expected, found, f"what trains beside {leaves['first'][0].path}")

    kit = trial.subject.kit
    counts: list[int] = []
    if _attributes_are_items(kit):
        trial.once(lambda: comes_back(lambda seed: _nested(kit, seed)))
        if counts and trial.subject.declares("trainable"):
            trial.once(knows_what_trains)
        if _can_train_nested(kit):
            trial.once(lambda: comes_back(lambda seed: _nested_run(kit, seed)))
            trial.once(trains_on)
    if hasattr(kit, "structures"):
        indices = range(len(kit.structures(0)))
        trial.each(indices, from_the_kit)
    else:
        trial.not_shown.append("the library's own layers and buffers; add structures to the kit")
    trial.note = f"{sum(counts)} arrays" if counts else ""
