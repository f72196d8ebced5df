"""The clause that runs a format beside a plain dict."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import hypothesis
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

import relume
from relume_conformance._checks.commits import fail_at, watched
from relume_conformance._checks.storage import holds, is_read_only, save, small_state
from relume_conformance._compare import refused
from relume_conformance._trial import Trial

_NAMES = st.sampled_from("ab")
_SEEDS = st.integers(0, 11)
_SCRIPT: list[tuple[Any, ...]] = [
    *[("failed_save", "a", 0), ("restore", "a"), ("save", "a", 1), ("save", "b", 7)],
    *[("restore", "a"), ("restore", "b"), ("overwrite", "a", 13), ("restore", "a")],
    *[("failed_save", "a", 2), ("save", "b", 3), ("restore", "a"), ("restore", "b")],
]


class _Beside:
    """A folder of checkpoints, and the dict that says what each must hold."""

    def __init__(self, trial: Trial) -> None:
        self._subject, self._folder = trial.subject, trial.path().parent
        self._expected: dict[str, dict[str, Any]] = {}

    def take(self, steps: list[tuple[Any, ...]]) -> None:
        action, *arguments = steps[-1]
        getattr(self, action)(*arguments)

    def save(self, name: str, seed: int, overwrite: bool = False) -> None:
        with self._outcome(name, overwrite, nullcontext()):
            save(self._subject, self._folder / name, small_state(seed), overwrite=overwrite)
            self._expected[name] = small_state(seed)

    def overwrite(self, name: str, seed: int) -> None:
        self.save(name, seed, overwrite=True)

    def failed_save(self, name: str, seed: int) -> None:
        state = watched(small_state(seed), fail_at(0))
        with self._outcome(name, True, refused(OSError, "a save whose array cannot be read")):
            save(self._subject, self._folder / name, state, overwrite=True)

    def restore(self, name: str) -> None:
        if name in self._expected:
            holds(self._folder / name, self._expected[name], f"the checkpoint {name}")
        else:
            with refused(relume.NotFoundError, "loading what was never saved"):
                relume.load(self._folder / name)

    def _outcome(
        self, name: str, overwrite: bool, usual: AbstractContextManager[None]
    ) -> AbstractContextManager[None]:
        if name in self._expected and not overwrite:
            return refused(relume.ExistsError, "a second save without overwrite")
        if name in self._expected and not self._subject.declares("overwrite"):
            return refused(relume.UnsupportedError, "overwriting")
        return usual


class _Machine(RuleBasedStateMachine):
    def __init__(self, trial: Trial) -> None:
        super().__init__()
        self._trial, self._beside = trial, _Beside(trial)
        self._steps: list[tuple[Any, ...]] = []

    def take(self, *step: Any) -> None:
        self._steps.append(step)
        self._trial.attempt(self._beside.take, self._steps)

    @rule(action=st.sampled_from(["save", "overwrite", "failed_save"]), name=_NAMES, seed=_SEEDS)
    def write(self, action: str, name: str, seed: int) -> None:
        self.take(action, name, seed)
        self.take("restore", name)

    @rule(name=_NAMES)
    def restore(self, name: str) -> None:
        self.take("restore", name)

    def teardown(self) -> None:
        self._trial.end_example()


def any_sequence(trial: Trial) -> None:
    def run(settings: hypothesis.settings) -> None:
        machines = hypothesis.seed(trial.seed)(partial(_Machine, trial))
        run_state_machine_as_test(machines, settings=settings)  # type: ignore[arg-type]

    if is_read_only(trial):
        return
    trial.explore(run, trial.share(4))
    scripted = _Machine(trial)
    for step in _SCRIPT:
        scripted.take(*step)
    scripted.teardown()
