"""Clauses on a framework's models over a whole life: many names, many restores, fine-tuning."""

import gc
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

import relume
from relume.plugin import capture
from relume_conformance._clauses.arrays import checkpoint_of, kit_dtypes, read
from relume_conformance._clauses.models import NAMES, WIDTH, leaves_of, new_weights, weights_of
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
from relume_conformance._harness import leaks
from relume_conformance._harness.compare import refused, require, same, unless_told
from relume_conformance._harness.processes import elsewhere
from relume_conformance._harness.subject import Subject
from relume_conformance._harness.trial import Trial
from relume_conformance._inputs.samples import extremes, hard_names, many_axes, noise, unlike


def many_names(trial: Trial) -> None:
    def model(count: int) -> None:
        names = hard_names(count)
        weights, frozen = new_weights(0, names), names[1::10]
        path = checkpoint_of(trial, {"model": kit.model(weights, frozen)})
        target = kit.model(new_weights(1, names[::-1]), frozen)
        restored = relume.restore(path, {"model": target})["model"]
        same(dict(sorted(weights.items())), weights_of(kit, restored), "the restored weights")
        if trial.subject.declares("trainable"):
            flags = {name: own[0].trainable for name, own in leaves_of(path, weights).items()}
            same({name: name not in frozen for name in names}, flags, "what trains")

    def of_other_kinds(case: tuple[str, list[NDArray[Any]]]) -> None:
        kinds, arrays = case
        weights = {f"weight_{index:02}": array for index, array in enumerate(arrays)}
        frozen = [name for name, array in weights.items() if "float" not in array.dtype.name]
        try:
            made, target = kit.model(weights, frozen), kit.model(unlike(weights), frozen)
            same(weights, weights_of(kit, made), "")
        except Exception:
            trial.not_shown.append(f"parameters of other {kinds}, which the kit cannot make")
            return
        path = checkpoint_of(trial, {"model": made})
        restored = relume.restore(path, {"model": target})["model"]
        same(weights, weights_of(kit, restored), "the restored weights")

    def arrays(count: int) -> None:
        values = [noise(seed % (count - 5), (2,)) for seed in range(count)]
        path = checkpoint_of(trial, [kit.array(part, 0) for part in values])
        with relume.open(path) as checkpoint:
            tied = [leaf.path for leaf in checkpoint.leaves.values() if leaf.tied_to]
        require(not tied, f"the arrays {tied} are taken for others, which are only equal")
        restored = relume.restore(path, [kit.array(values[0], 0) for _ in values])
        same(values, read(kit, restored), "the restored arrays")

    def run(count: int) -> None:
        names = hard_names(count)[: count + 2]
        state = begin(kit, MID_WINDOW, names)
        path, expected = checkpoint_of(trial, state), finish(kit, state)
        resumed = relume.restore(path, other(kit, MID_WINDOW, names=names))
        same(expected, finish(kit, resumed), "the weights two windows after a restore")

    kit, scale = trial.subject.kit, min(trial.examples, 40) - 7
    # A parameter costs far less in a model that is only a dict.
    count = scale * (80 if isinstance(kit.model(new_weights(0), ()), dict) else 20)
    trial.each([count], model)
    shapes = [*many_axes(), noise(0, (7,)), noise(1, ()), noise(2, (3, 1))]
    dtypes = [extremes(dtype) for dtype in kit_dtypes(trial.subject)]
    floats = [array for array in dtypes if "float" in array.dtype.name]
    others = [array for array in dtypes if "float" not in array.dtype.name]
    trial.each([("ranks", shapes), ("floats", floats), ("dtypes", others)], of_other_kinds)
    trial.each([min(30 * trial.examples, 1200)], arrays)
    trial.each([2 * scale + 5], run)
    trial.note = f"{count + 10} parameters, {2 * scale + 7} in training"


def repetition(trial: Trial) -> None:
    def rolls_back() -> None:
        state, paths = begin(kit, Run(1, 1)), []
        for steps in (0, 2, 3):
            paths.append(checkpoint_of(trial, train(kit, state, steps)))
        ends = [ending(trial.subject, Run(1, steps)) for steps in (1, 3, 6)]
        for turn, index in enumerate((1, 0, 2, 2), start=1):
            state = relume.restore(paths[index], state)
            same(ends[index], finish(kit, state), f"the weights after restore {turn} into one run")
        for path in paths:
            state = relume.restore(path, state)
        state = relume.restore(checkpoint_of(trial, state), other(kit, MID_WINDOW))
        same(ends[-1], finish(kit, state), "the weights after a save of what was just restored")

    def one_array(place: int) -> None:
        target = kit.array(noise(9, (3, 2)), place)
        for values in (noise(seed, (3, 2)) for seed in range(3)):
            [target] = relume.restore(checkpoint_of(trial, [values]), [target])
            same([values], read(kit, [target]), "an array that is restored again")
            same([values], relume.load(checkpoint_of(trial, [target])), "that array, saved again")

    def lets_go() -> None:
        kept = _outliving(kit, lambda state: relume.restore(checkpoint_of(trial, state), state))
        if kept:
            kept -= _outliving(kit, lambda state: None)
        require(not kept, f"saving and restoring leaks: it keeps each {' and '.join(sorted(kept))}")

    kit = trial.subject.kit
    trial.once(rolls_back)
    trial.each(range(kit.places), one_array)
    trial.once(lambda: elsewhere(_save_and_restore_often, trial.subject, trial.path()))
    trial.once(lets_go)


def _outliving(kit: Any, use: Callable[[State], object]) -> set[str]:
    """Name the classes of a run's objects that are still in memory once the next run is over."""

    def references_to_a_run(seed: int) -> list[Callable[[], object]]:
        use(state := begin(kit, Run(seed, 2)))
        training, references = state["optimizer"], list[Callable[[], object]]()
        for value in [
            state["model"],
            *(training.values() if type(training) is dict else [training]),
        ]:
            with suppress(TypeError):
                references.append(weakref.ref(value))
        return references

    references = references_to_a_run(1)
    references_to_a_run(2)
    gc.collect()
    return {type(value).__name__ for alive in references if (value := alive()) is not None}


def _save_and_restore_often(subject: Subject, path: Path) -> None:
    def state(seed: int) -> dict[str, Any]:
        model = subject.kit.model({"first": noise(seed, leaks.SHAPE)}, ())
        return {"model": model, "array": subject.kit.array(noise(seed, leaks.SHAPE), 0)}

    def work(number: int) -> None:
        relume.save(path, state(number), overwrite=True)
        relume.restore(path, state(number + 1))

    leaks.require_no_leak(work, "saving and restoring", lambda number: [state(0), state(1)])


def fine_tuning(trial: Trial) -> None:
    def ids(path: Path) -> dict[str, str]:
        return {name: found[0].path for name, found in leaves_of(path, new_weights(0)).items()}

    def keeps(name: str) -> None:
        path = checkpoint_of(trial, {"model": kit.model(new_weights(0), ())})
        head = {name: noise(0, (WIDTH, 2))}
        target = {"model": kit.model(new_weights(1) | head, ())}
        restored = relume.restore(path, target, keep=[ids(path)[name]])["model"]
        same(new_weights(0) | head, weights_of(kit, restored), "the weights, of which one is kept")

    def other_parameters() -> None:
        whole, part = (kit.model(new_weights(0, names), ()) for names in (NAMES, NAMES[:2]))
        for saved, target, what in ((whole, part, "fewer"), (part, whole, "more")):
            path = checkpoint_of(trial, {"model": saved})
            with refused(relume.ContractError, f"restoring into a model with {what} parameters"):
                relume.restore(path, {"model": target})

    def omits() -> None:
        def model(seed: int, base: int) -> dict[str, Any]:
            weights = new_weights(seed) | {"second": new_weights(base)["second"]}
            return {"model": kit.model(weights, ["second"])}

        base, path = ids(checkpoint_of(trial, model(0, 0)))["second"], trial.path()
        relume.save(path, model(0, 0), omit=[base])
        # A library may count a frozen weight among its buffers, which are never omitted.
        if restored := unless_told(lambda: relume.restore(path, model(1, 1))):
            same(new_weights(0), weights_of(kit, restored["model"]), "the weights on another base")
        restored = relume.restore(path, model(1, 0))["model"]
        same(new_weights(0), weights_of(kit, restored), "the weights, of which one was omitted")

    def only_the_model() -> None:
        state, target = begin(kit, Run(1, 2)), other(kit, Run(1, 2))
        expected, path = weights_of(kit, state["model"]), checkpoint_of(trial, state)
        restored = relume.restore(path, {"model": target["model"]})["model"]
        same(expected, weights_of(kit, restored), "the weights, without their optimizer")

    kit = trial.subject.kit
    trial.each(NAMES[::2], keeps)
    trial.once(other_parameters)
    trial.once(only_the_model)
    if trial.subject.declares("trainable"):
        trial.once(omits)


def freezes_as_saved(trial: Trial) -> None:
    def flags(model: Any) -> dict[str, bool | None]:
        found = leaves_of(checkpoint_of(trial, {"model": model}), weights_of(kit, model))
        return {name: leaves[0].trainable for name, leaves in found.items()}

    def can_change(model: Any) -> bool:
        arrays = [leaf.array for leaf in capture(model).record.stored if leaf.array]
        able = [array for array in arrays if array.set_trainable]
        return len(able) >= len(NAMES)

    def check(frozen_now: tuple[str, ...]) -> None:
        model = kit.model(new_weights(0), ["second"])
        path, target = checkpoint_of(trial, [model]), [kit.model(new_weights(1), frozen_now)]
        before = flags(target[0])
        report = relume.check(path, target, check_trainable="saved")
        same(before, flags(target[0]), "what trains after a dry run")
        if not report.ok and not can_change(target[0]):
            return
        [restored] = relume.restore(path, target, check_trainable="saved")
        same(flags(model), flags(restored), "what trains after check_trainable='saved'")
        same(new_weights(0), weights_of(kit, restored), "the restored weights")

    kit = trial.subject.kit
    can_freeze = can_change(kit.model(new_weights(0), ()))
    if not trial.subject.declares("trainable"):
        trial.undeclared = "trainable"
        trial.once(lambda: require(not can_freeze, "it has set_trainable, and not trainable"))
        return
    if not can_freeze:
        trial.undeclared = "set_trainable"
    trial.each([(), ("first",)], check)
