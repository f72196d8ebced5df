"""Clauses that judge by the live objects, since a save shows only what the backend sees."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import relume
from relume.plugin import capture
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

    def keeps_its_mode() -> None:
        models = [kit.model(new_weights(seed), ()) for seed in range(2)]
        before = [getattr(model, "training", None) for model in models]
        models[1:] = relume.restore(checkpoint_of(trial, models[:1]), models[1:])
        after = [getattr(model, "training", None) for model in models]
        if type(before[0]) is bool:
            same(before, after, "`training` of the saved and of the restored model")

    kit = trial.subject.kit
    trial.once(in_place)
    trial.once(keeps_its_mode)
    trial.each([(MID_WINDOW, 0), (Run(1, 2), 5)], check)


def _attributes_are_items(kit: Any) -> bool:
    """Say whether the kit's models are dicts that take attributes as items, as MLX's are."""
    model = kit.model(new_weights(0), ())
    with suppress(AttributeError, TypeError):
        if issubclass(type(model), dict):
            model.child = kit.model(new_weights(1), ())
            return "child" in model
    return False


def _nested(kit: Any, seed: int, before: Callable[[Any], object] | None = None) -> Any:
    """Give such a model, with models, lists and buffers set on it. `before` gets it without."""

    def model(number: int, frozen: tuple[str, ...] = ()) -> Any:
        return kit.model(new_weights(100 * seed + number), frozen)

    root = model(0)
    if before:
        before(root)
    root.child = model(1, ("second",))
    root.child.child = model(2)
    root.blocks = [model(3 + index) for index in range(12)]
    root.heads = {"left": [model(20)], "right": kit.array(noise(seed, (2,)), 0)}
    root.child._table = kit.array(noise(seed + 2, (3,)), 0)
    root.child.running_mean = kit.array(noise(seed + 4, (3,)), 0)
    return root


def _oddly_nested(kit: Any, seed: int) -> Any:
    """Give such a model, with its parts where a walk over it may not look."""

    def model(number: int) -> Any:
        return kit.model(new_weights(100 * seed + number, ["first"]), ())

    root = inner = model(0)
    for depth in range(1, 9):
        inner.child = model(depth)
        inner = inner.child
    root._teacher = model(10)
    root.layers = [model(11), abs, model(12)]
    root.grid = [[model(13)], [model(14), model(15)]]
    root.scales = [kit.array(noise(2 * seed + index, (2,)), 0) for index in range(2)]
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


class _Structure:
    """Three of one structure, and what each held at first: one to save, its twin, and a target."""

    def __init__(self, kit: Any, make: Callable[[int], Any]) -> None:
        self._kit = kit
        self.saved, self.twin, self.target = ({"model": make(seed)} for seed in (0, 0, 1))
        self._expected = survey(kit, self.saved)
        self._repeatable = agreeing(self._expected, survey(kit, self.twin))
        self._right_before = agreeing(self._expected, survey(kit, self.target))

    def require_arrays(self, restored: State) -> int:
        """Give the number of arrays that were compared."""
        arrays = arrays_in(self._expected) & self._repeatable
        require(arrays - self._right_before, "the kit's structure ignores the seed")
        # What was right before the restore must still be, such as the class of each module.
        unchanged = {path for path in self._right_before if "._" not in path}
        found = survey(self._kit, restored)
        require_alike(self._expected, found, arrays | unchanged, "after a restore")
        return len(arrays)

    def require_settings(self, restored: State, warning: str) -> None:
        """Require that each public float attribute is as saved, or that the warning names it."""
        found = survey(self._kit, restored)
        for path in sorted(self._repeatable - agreeing(self._expected, found)):
            value, _, is_private = self._expected[path]
            name = path.rpartition(".")[2]
            if type(value) is float and not is_private and name.isidentifier():
                require(
                    name in warning,
                    f"{path} was {value}, and is neither restored nor named in a warning; list it "
                    "under 'settings' in the notes of its Fields",
                )


def _restore_as_saved(path: Path, target: State) -> tuple[State, str]:
    """Give the restored state, and the text of each InexactWarning."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        restored = relume.restore(path, target, check_trainable="saved")
    inexact = [one for one in caught if issubclass(one.category, relume.InexactWarning)]
    return restored, "\n".join(str(one.message) for one in inexact)


def _flags(state: State) -> dict[str, bool | None]:
    return {name: leaf.trainable for name, leaf in sorted(capture(state).record.leaves.items())}


def nesting(trial: Trial) -> None:
    def comes_back(make: Callable[[int], Any]) -> None:
        def save_and_restore() -> Any:
            return relume.restore(checkpoint_of(trial, structure.saved), structure.target)

        structure = _Structure(kit, make)
        if restored := unless_told(save_and_restore):
            counts.append(structure.require_arrays(restored))
        else:
            trial.not_shown.append("a structure that was refused, or warned of")

    def from_the_kit(index: int) -> None:
        structure = _Structure(kit, lambda seed: kit.structures(seed)[index])
        path = checkpoint_of(trial, structure.saved)
        same("", _restore_as_saved(path, structure.twin)[1], "the warning about an equal target")
        restored, warning = _restore_as_saved(path, structure.target)
        counts.append(structure.require_arrays(restored))
        structure.require_settings(restored, warning)
        same(_flags(structure.saved), _flags(restored), "what trains after check_trainable='saved'")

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
        loose = leaves_of(path, {"attribute": noise(4, (3,)), "item": noise(0, (2,))})
        [attribute, *_], [item, *_] = loose.values()
        same(
            attribute.trainable,
            item.trainable,
            f"whether {item.path} trains as {attribute.path} does",
        )

    kit = trial.subject.kit
    counts: list[int] = []
    if _attributes_are_items(kit):
        trial.once(lambda: comes_back(partial(_nested, kit)))
        if counts and trial.subject.declares("trainable"):
            trial.once(knows_what_trains)
        trial.once(lambda: comes_back(partial(_oddly_nested, kit)))
        trial.once(lambda: comes_back(partial(_nested, kit, before=partial(checkpoint_of, trial))))
        if _can_train_nested(kit):
            trial.once(lambda: comes_back(partial(_nested_run, kit)))
            trial.once(trains_on)
    if hasattr(kit, "structures"):
        indices = range(len(kit.structures(0)))
        trial.each(indices, from_the_kit)
    else:
        trial.not_shown.append("the library's own layers and buffers; add structures to the kit")
    trial.note = f"{sum(counts)} arrays" if counts else ""
