"""Runs one clause on one subject. It owns the settings, and counts the examples that ran."""

import faulthandler
import pprint
import shutil
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import hypothesis
import numpy as np
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis.strategies import SearchStrategy

from relume_conformance._compare import Failure, require
from relume_conformance._runner import CannotRun
from relume_conformance._subject import Subject

T = TypeVar("T")

HANG_SECONDS = 300
_SHRINKING_SECONDS = 8
_CASE_CHARACTERS = 4000


class _OutOfTime(BaseException):
    """Passes through Hypothesis, to end the shrinking of a case that is slow to run."""


class Trial:
    def __init__(self, subject: Subject, seed: int, examples: int, scratch: Path) -> None:
        self.subject, self.seed, self.examples = subject, seed, examples
        self.ran = 0
        self.undeclared: str | None = None
        self.note = ""
        self.problem = self.case = ""
        """The latest failure, which is the smallest once shrinking has ended."""
        self._scratch = scratch / "cases"
        self._give_up = float("inf")

    def lacks(self, capability: str) -> bool:
        """Say whether the clause must show that a capability is withheld, and note it if so."""
        if self.subject.declares(capability):
            return False
        self.undeclared = capability
        return True

    def path(self) -> Path:
        """Give a place for a checkpoint, alone in a new folder that lasts for this example."""
        self._scratch.mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(dir=self._scratch)) / "checkpoint"

    def lasting_path(self) -> Path:
        """Give a place for a checkpoint that several examples use."""
        return Path(tempfile.mkdtemp(dir=self._scratch.parent)) / "checkpoint"

    def once(self, body: Callable[[], object]) -> None:
        self.each([None], lambda _: body())

    def each(self, cases: Iterable[T], body: Callable[[T], object]) -> None:
        for case in cases:
            try:
                self.attempt(body, case)
            finally:
                self.end_example()

    def for_all(
        self,
        cases: SearchStrategy[T],
        body: Callable[[T], object],
        *,
        always: Iterable[Any] = (),
        cost: int = 1,
    ) -> None:
        """Run generated cases, then the fixed ones. A costly body gets that many times fewer."""

        def run(settings: hypothesis.settings) -> None:
            test = hypothesis.given(cases)(lambda case: self.each([case], body))
            hypothesis.seed(self.seed)(settings(test))()

        self.explore(run, self.share(cost))
        for case in always:
            if self._fails(body, case):
                # Hypothesis shrinks only what it generated.
                with suppress(_OutOfTime):
                    while case := next((c for c in _parts(case) if self._fails(body, c)), None):
                        pass
                raise Failure(self.problem)

    def _fails(self, body: Callable[[T], object], case: T) -> bool:
        try:
            self.each([case], body)
        except Failure:
            return True
        return False

    def share(self, cost: int) -> int:
        return -(-self.examples // cost)

    def explore(self, run: Callable[[hypothesis.settings], None], wanted: int) -> None:
        before = self.ran
        # Each setting is given, so that no profile that something has loaded can weaken it.
        settings = hypothesis.settings(
            max_examples=wanted, stateful_step_count=8, phases=[Phase.generate, Phase.shrink],
            derandomize=False, database=None, deadline=None, backend="hypothesis",
            suppress_health_check=list(HealthCheck), verbosity=Verbosity.quiet,
            report_multiple_bugs=False, print_blob=False,
        )  # fmt: skip
        with suppress(_OutOfTime):
            run(settings)
        require(not self.problem, self.problem)
        require(self.ran - before >= wanted, f"only {self.ran - before} of {wanted} examples ran")

    def attempt(self, body: Callable[[T], object], case: T) -> None:
        """Run a backend's code. Any way out but a return fails, a skip or an `assume` too."""
        if time.monotonic() > self._give_up:
            raise _OutOfTime
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        try:
            body(case)
        except CannotRun:
            raise
        except BaseException as error:
            self._give_up = min(self._give_up, time.monotonic() + _SHRINKING_SECONDS)
            self.problem, self.case = explain(error), _show(case)
        else:
            return
        # One origin for all failures lets Hypothesis shrink from any of them to any other.
        raise Failure(self.problem)

    def end_example(self) -> None:
        self.ran += 1
        shutil.rmtree(self._scratch, ignore_errors=True)


def _parts(case: Any) -> Iterator[Any]:
    """Give a dict or a list with less in it, at any depth, but never with nothing."""
    if type(case) not in (dict, list):
        return

    def made_of(items: list[tuple[Any, Any]]) -> Any:
        return dict(items) if type(case) is dict else [value for _, value in items]

    items = list(case.items() if type(case) is dict else enumerate(case))
    if half := len(items) // 2:
        yield from (made_of(items[:half]), made_of(items[half:]))
        yield from (made_of(items[:at] + items[at + 1 :]) for at in range(len(items)))
    for at, (key, value) in enumerate(items):
        yield from (made_of([*items[:at], (key, part), *items[at + 1 :]]) for part in _parts(value))


def explain(error: BaseException) -> str:
    if isinstance(error, Failure):
        return str(error)
    frames = "".join(traceback.format_tb(error.__traceback__, limit=-4))
    return f"{type(error).__name__}: {error}\n{frames}".rstrip()


def _show(case: object) -> str:
    with np.printoptions(threshold=40, edgeitems=2, linewidth=100):
        text = "" if case is None else pprint.pformat(case, width=100, sort_dicts=False)
    return text if len(text) <= _CASE_CHARACTERS else f"{text[:_CASE_CHARACTERS]} ..."
