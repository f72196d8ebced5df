"""The clause that runs a format beside a plain dict."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import hypothesis
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

import relume
from relume_conformance._clauses.storage import holds, needs_write, save
from relume_conformance._harness.compare import refused
from relume_conformance._harness.trial import Trial
from relume_conformance._inputs.samples import small_state
from relume_conformance._inputs.sharded import fail_at, watched

_NAMES = st.sampled_from("ab")
_SEEDS = st.integers(0, 11)
Step = tuple[Any, ...]
"""The name of a method of `_Checkpoints`, and its arguments."""
_SCRIPT: list[Step] = [
    ("failed_save", "a", 0),
    ("restore", "a"),
    ("save", "a", 1),
    ("save", "b", 7),
    ("restore", "a"),
    ("restore", "b"),
    ("overwrite", "a", 13),
    ("restore", "a"),
    ("failed_save", "a", 2),
    ("save", "b", 3),
    ("restore", "a"),
    ("restore", "b"),
]


class _Checkpoints:
    """A folder of checkpoints, and the dict that says what each must hold. A save changes both."""

    def __init__(self, trial: Trial) -> None:
        self._subject, self._folder = trial.subject, trial.path().parent
        self._expected: dict[str, dict[str, Any]] = {}

    def take_last(self, steps: list[Step]) -> None:
        """Take one step. The earlier ones are given so that a failure shows them as its case."""
        action, *arguments = steps[-1]
        getattr(self, action)(*arguments)

    def save(self, name: str, seed: int, overwrite: bool = False) -> None:
        with self._expected_outcome(name, overwrite=overwrite, usual=nullcontext()):
            save(self._subject, self._folder / name, small_state(seed), overwrite=overwrite)
            self._expected[name] = small_state(seed)

    def overwrite(self, name: str, seed: int) -> None:
        self.save(name, seed, overwrite=True)

    def failed_save(self, name: str, seed: int) -> None:
        state = watched(small_state(seed), fail_at(0))
        failure = refused(OSError, "a save whose array cannot be read")
        with self._expected_outcome(name, overwrite=True, usual=failure):
            save(self._subject, self._folder / name, state, overwrite=True)

    def restore(self, name: str) -> None:
        if name in self._expected:
            holds(self._folder / name, self._expected[name], f"the checkpoint {name}")
        else:
            with refused(relume.NotFoundError, "loading what was never saved"):
                relume.load(self._folder / name)

    def _expected_outcome(
        self, name: str, *, overwrite: bool, usual: AbstractContextManager[None]
    ) -> AbstractContextManager[None]:
        if name in self._expected and not overwrite:
            return refused(relume.ExistsError, "a second save without overwrite")
        if name in self._expected and not self._subject.declares("overwrite"):
            return refused(relume.UnsupportedError, "overwriting")
        return usual


class _Machine(RuleBasedStateMachine):
    """One example. It owns a new folder of checkpoints, and the steps taken in it so far."""

    def __init__(self, trial: Trial) -> None:
        super().__init__()
        self._trial, self._checkpoints = trial, _Checkpoints(trial)
        self._steps: list[Step] = []

    def take(self, *step: Any) -> None:
        self._steps.append(step)
        self._trial.attempt(self._checkpoints.take_last, self._steps)

    @rule(action=st.sampled_from(["save", "overwrite", "failed_save"]), name=_NAMES, seed=_SEEDS)
    def write(self, action: str, name: str, seed: int) -> None:
        self.take(action, name, seed)
        self.take("restore", name)

    @rule(name=_NAMES)
    def restore(self, name: str) -> None:
        self.take("restore", name)

    def teardown(self) -> None:
        self._trial.end_example()


@needs_write
def any_sequence(trial: Trial) -> None:
    def run(settings: hypothesis.settings) -> None:
        machines = hypothesis.seed(trial.seed)(partial(_Machine, trial))
        run_state_machine_as_test(machines, settings=settings)  # type: ignore[arg-type]

    trial.explore(run, cost=4)
    scripted = _Machine(trial)
    for step in _SCRIPT:
        scripted.take(*step)
    scripted.teardown()
