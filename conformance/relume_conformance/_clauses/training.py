"""Clauses on a framework's training run. Each compares it with a run that nothing disturbed."""

import random
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

import relume
from relume_conformance._clauses.arrays import checkpoint_of
from relume_conformance._clauses.models import NAMES, WIDTH, Weights, new_weights, weights_of
from relume_conformance._harness.compare import difference, refused, require, same, unless_told
from relume_conformance._harness.processes import elsewhere
from relume_conformance._harness.subject import Subject
from relume_conformance._harness.trial import Trial
from relume_conformance._inputs.samples import noise

State = dict[str, Any]
_WINDOW = 2
"""The microbatches that a kit accumulates for each update."""


class Run(NamedTuple):
    """All that sets a training run, up to the point of its save."""

    seed: int
    steps: int
    """The microbatches before the save. An odd number ends inside a window."""
    frozen: tuple[str, ...] = ()


MID_WINDOW = Run(1, 3)
_RUNS = st.builds(
    Run, st.integers(0, 2**30), st.sampled_from([3, 1, 2, 0]), st.sampled_from([(), ("second",)])
)


def begin(kit: Any, run: Run, names: Iterable[str] = NAMES) -> State:
    """Start a run from its seed, and train it up to the point of the save."""
    random.seed(run.seed)
    np.random.seed(run.seed)
    kit.seed(run.seed)
    model = kit.model(new_weights(run.seed, names), run.frozen)
    state = {"model": model, "optimizer": kit.optimizer(model), "rng": relume.RNG(), "step": 0}
    return train(kit, state, run.steps)


def other(kit: Any, run: Run, steps: int = 0, names: Iterable[str] = NAMES) -> State:
    """Give a target for a run: the same model, from another seed."""
    return begin(kit, Run(run.seed + 1, steps, run.frozen), names)


def train(kit: Any, state: State, steps: int) -> State:
    for _ in range(steps):
        batch = np.random.default_rng(state["step"]).normal(size=(8, WIDTH)).astype(np.float32)
        state["model"], state["optimizer"] = kit.step(state["model"], state["optimizer"], batch)
        state["step"] += 1
    return state


def finish(kit: Any, state: State) -> Weights:
    """End the window and train two more, since what a restore lost shows only by then."""
    while state["step"] % _WINDOW != 0:
        train(kit, state, 1)
    train(kit, state, 2 * _WINDOW)
    return weights_of(kit, state["model"])


@cache
def ending(subject: Subject, run: Run) -> Weights:
    """Give the weights with which a run ends if nothing disturbs it. Training is slow."""
    return finish(subject.kit, begin(subject.kit, run))


def _unbroken(trial: Trial, run: Run) -> tuple[Path, Weights]:
    """Give a run's checkpoint, and the weights with which it ends if it goes on."""
    return checkpoint_of(trial, begin(trial.subject.kit, run)), ending(trial.subject, run)


def _require_a_sensitive_kit(kit: Any) -> None:
    """Require a run that repeats, accumulates, and depends on its optimizer and generators."""
    state = begin(kit, Run(0, 0))
    history = [weights_of(kit, train(kit, state, steps)["model"]) for steps in (0, 1, 1)]
    same(history[0], history[1], "the kit's weights inside a window")
    require(difference(history[1], history[2]), "the kit's weights do not train")
    end = finish(kit, state)
    require(all(np.isfinite(values).all() for values in end.values()), "the kit's run diverges")
    same(end, finish(kit, begin(kit, Run(0, 2))), "the kit's run, repeated")
    forgetful = begin(kit, Run(0, 2))
    forgetful["optimizer"] = kit.optimizer(forgetful["model"])
    require(difference(end, finish(kit, forgetful)), "the kit's optimizer has no state")
    kit.seed(1)
    model = kit.model(new_weights(0), ())
    reseeded = train(kit, {"model": model, "optimizer": kit.optimizer(model), "step": 0}, 2)
    require(difference(end, finish(kit, reseeded)), "the kit's run uses no random numbers")


def continues(trial: Trial) -> None:
    def check(case: tuple[Run, int]) -> None:
        run, steps_of_target = case
        state = begin(kit, run)
        path, expected = checkpoint_of(trial, state), finish(kit, state)
        whole = relume.load(checkpoint_of(trial, state))
        resumed = relume.restore(path, other(kit, run, steps_of_target))
        same(expected, finish(kit, resumed), "the weights two windows after a restore")
        same(whole, relume.load(checkpoint_of(trial, resumed)), "the whole state by then")

    kit = trial.subject.kit
    trial.once(lambda: _require_a_sensitive_kit(kit))
    fixed = [(MID_WINDOW, 0), (Run(1, 2), 3), (Run(1, 0), 0), (Run(1, 0), 3)]
    trial.for_all(st.tuples(_RUNS, st.integers(0, 3)), check, always=fixed, cost=4)


def travels(trial: Trial) -> None:
    def check(run: Run) -> None:
        path, expected = _unbroken(trial, run)
        found = elsewhere(_resume, trial.subject, run, path.rename(trial.path()))
        same(expected, found, "the weights two windows after a restore in a new process")

    trial.each([MID_WINDOW], check)


def _resume(subject: Subject, run: Run, path: Path) -> Weights:
    return finish(subject.kit, relume.restore(path, other(subject.kit, run)))


def binds_by_id(trial: Trial) -> None:
    def check(case: tuple[Run, tuple[str, ...]]) -> None:
        run, order = case
        path, expected = _unbroken(trial, run)
        resumed = relume.restore(path, other(kit, run, names=order))
        same(expected, finish(kit, resumed), f"the weights, declared in the order {order}")

    def two_models() -> None:
        def pair(first: Run, second: Run) -> dict[str, State]:
            # An optimizer may stand before its model, too.
            return {"one": begin(kit, first), "two": dict(reversed(begin(kit, second).items()))}

        def next_update(state: State) -> Weights:
            return weights_of(kit, train(kit, state, _WINDOW)["model"])

        states = pair(Run(1, 2), Run(3, 2))
        path = checkpoint_of(trial, states)
        expected = [next_update(state) for state in states.values()]
        target = pair(Run(5, 0), Run(7, 0))
        if resumed := unless_told(lambda: relume.restore(path, target)):
            found = [next_update(state) for state in resumed.values()]
            same(expected, found, "the weights of two models with the same names")
        else:
            trial.not_shown.append(
                "two models with the same names, which were refused or warned of"
            )

    kit = trial.subject.kit
    rotated = MID_WINDOW, ("second", "third", "first")
    reversed_with_one_frozen = Run(1, 3, frozen=("second",)), ("third", "second", "first")
    trial.each([rotated, reversed_with_one_frozen], check)
    trial.once(two_models)


def builds(trial: Trial) -> None:
    def check(built: tuple[str, ...]) -> None:
        def model(state: State, saved: relume.Checkpoint) -> object:
            calls.append("model")
            same(MID_WINDOW.steps, state["step"], "the plain value that a Build sees")
            held = {saved.read(name).tobytes() for name in saved.leaves}
            missing = [name for name in weights if weights[name].tobytes() not in held]
            require(not missing, f"the model's own record lacks {missing}")
            return ready["model"]

        def optimizer(state: State, saved: relume.Checkpoint) -> object:
            calls.append("optimizer")
            same(weights, weights_of(kit, state["model"]), "the weights that a Build sees")
            require(saved.leaves, "the optimizer's own record has no leaves")
            return kit.optimizer(state["model"])

        calls: list[str] = []
        original = begin(kit, MID_WINDOW)
        path, weights = checkpoint_of(trial, original), weights_of(kit, original["model"])
        expected, ready = ending(trial.subject, MID_WINDOW), other(kit, MID_WINDOW)
        makers = {"model": model, "optimizer": optimizer}
        target = ready | {name: relume.Build(makers[name]) for name in built}
        same([*built], relume.check(path, target).unchecked, "what a dry run leaves unchecked")
        resumed = relume.restore(path, target)
        same([*built], calls, "the calls of each Build")
        same(expected, finish(kit, resumed), "the weights two windows after a restore")

    kit = trial.subject.kit
    trial.each([("optimizer",), ("model", "optimizer")], check)


def _undisturbed_by(trial: Trial, run: Run, disturb: Callable[[State], object], what: str) -> None:
    expected, state = ending(trial.subject, run), begin(trial.subject.kit, run)
    disturb(state)
    same(expected, finish(trial.subject.kit, state), f"the weights two windows after {what}")


def no_side_effect(trial: Trial) -> None:
    def check(run: Run) -> None:
        _undisturbed_by(trial, run, lambda state: checkpoint_of(trial, state), "a save")

    trial.for_all(_RUNS, check, always=[Run(1, 0), Run(1, 2), MID_WINDOW], cost=10)


def refusal_changes_nothing(trial: Trial) -> None:
    def last_item_differs(run: Run) -> None:
        def attempt(state: State) -> None:
            target = state | {"last": kit.array(noise(0, (3,)), 0)}
            require(not relume.check(path, target).ok, "a dry run accepts another shape")
            with refused(relume.ContractError, "restoring another shape", "last", "(2,)", "(3,)"):
                relume.restore(path, target)

        path = checkpoint_of(trial, other(kit, run, 2) | {"last": noise(0, (2,))})
        _undisturbed_by(trial, run, attempt, "a refused restore")

    def parameter_differs(name: str) -> None:
        path = checkpoint_of(trial, {"model": kit.model(new_weights(0), ())})
        weights = new_weights(1) | {name: np.ones((WIDTH, 1), np.float32)}
        model = kit.model(weights, ())
        with refused(relume.ContractError, "restoring a parameter of another shape"):
            relume.restore(path, {"model": model})
        same(weights, weights_of(kit, model), "the weights after a refused restore")

    kit = trial.subject.kit
    trial.each(NAMES, parameter_differs)
    trial.each([Run(1, 0), MID_WINDOW], last_item_differs)
