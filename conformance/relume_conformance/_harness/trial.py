"""Runs one clause on one subject, and counts the examples that really ran."""

import faulthandler
import math
import pprint
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import hypothesis
import numpy as np
from hypothesis.strategies import SearchStrategy

from relume_conformance._harness.compare import require
from relume_conformance._harness.diagnosis import diagnose
from relume_conformance._harness.errors import CannotRun, Failure
from relume_conformance._harness.generation import settings_for
from relume_conformance._harness.processes import HANG_SECONDS
from relume_conformance._harness.shrinking import SHRINKS, Allowance, StopShrinking, smaller_cases
from relume_conformance._harness.subject import Subject

T = TypeVar("T")

_CASE_CHARACTERS = 4000


class Finding(NamedTuple):
    """One failure, as the report shows it."""

    problem: str
    case: str = ""


class Trial:
    """What a clause's check is given: its subject, and the ways to run cases on it.

    It owns the cases' folders and the outcome. `ran` grows with each example, `finding` changes
    with each failure, and the check itself may set `undeclared`, `note` and `not_shown`.
    """

    def __init__(
        self, subject: Subject, seed: int, examples: int, scratch: Path, *, shrinks: bool = True
    ) -> None:
        self.subject, self.seed, self.examples = subject, seed, examples
        self.ran = 0
        self.undeclared: str | None = None
        """The capability that the check shows to be withheld, in place of its usual work."""
        self.note = ""
        """What the check covered, where that depends on the backend or its kit."""
        self.not_shown: list[str] = []
        """Each part of the clause that could not be tried, with what it would take."""
        self._scratch = scratch / "cases"
        self._findings: list[Finding] = []
        self._may_shrink, self._shrinks = shrinks, SHRINKS
        self._allowance: Allowance | None = None
        self._watchdog_set = -math.inf

    @property
    def finding(self) -> Finding | None:
        """The failure to report. Shrinking ends by putting its smallest one last."""
        return self._findings[-1] if self._findings else None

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
        shrinks: int = SHRINKS,
    ) -> None:
        """Run generated cases, then the fixed ones. A body of `cost` 4 gets a quarter as many."""

        def run(settings: hypothesis.settings) -> None:
            test = hypothesis.given(cases)(lambda case: self.each([case], body))
            hypothesis.seed(self.seed)(settings(test))()

        self.explore(run, cost=cost, shrinks=shrinks)
        for case in always:
            try:
                self.each([case], body)
            except Failure:
                # Hypothesis shrinks only what it generated.
                with self._shrinking():
                    self._shrink(body, case)
                raise

    def explore(
        self, run: Callable[[hypothesis.settings], None], *, cost: int, shrinks: int = SHRINKS
    ) -> None:
        """Have `run` start Hypothesis with the suite's settings, and require that all of it ran."""
        wanted, before = math.ceil(self.examples / cost), self.ran
        self._shrinks = shrinks // cost
        with self._shrinking():
            run(settings_for(wanted))
        if self.finding:
            raise Failure(self.finding.problem)
        require(self.ran - before >= wanted, f"only {self.ran - before} of {wanted} examples ran")

    def attempt(self, body: Callable[[T], object], case: T) -> None:
        """Run a backend's code. Any way out but a return fails, a skip or an `assume` too."""
        if self._allowance:
            self._allowance.stop_if_spent()
        if time.monotonic() > self._watchdog_set + 1:  # Setting it starts a thread.
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            self._watchdog_set = time.monotonic()
        try:
            body(case)
        except CannotRun:
            raise
        except BaseException as error:
            self._findings.append(Finding(diagnose(error, lambda: body(case)), _show(case)))
            self._allowance = self._allowance or Allowance(
                self._shrinks if self._may_shrink else -1
            )
        else:
            return
        # Hypothesis tells failures apart by the line that raised them, and shrinks within one kind.
        # Raising them all from here lets it shrink from any failure to any other.
        raise Failure(self._findings[-1].problem)

    def end_example(self) -> None:
        self.ran += 1
        if self._allowance:
            self._allowance.spend_one()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _shrink(self, body: Callable[[T], object], case: T) -> None:
        """Go on to the first smaller case that fails too, for as long as there is one."""
        candidates = smaller_cases(case)
        while (candidate := next(candidates, None)) is not None:
            try:
                self.each([candidate], body)
            except Failure:
                candidates = smaller_cases(candidate)

    @contextmanager
    def _shrinking(self) -> Iterator[None]:
        """If the search is stopped, settle on the shortest case that has failed."""
        try:
            yield
        except StopShrinking as stop:
            # Hypothesis tries larger cases on its way too, so the latest need not be the smallest.
            shortest = min(reversed(self._findings), key=lambda finding: len(finding.case))
            self._findings.append(Finding(shortest.problem + stop.remark, shortest.case))


Check = Callable[[Trial], None]
"""The code of one clause. It raises Failure, or returns once it has run some examples."""


def _show(case: object) -> str:
    with np.printoptions(threshold=40, edgeitems=2, linewidth=100):
        text = "" if case is None else pprint.pformat(case, width=100, sort_dicts=False)
    return text if len(text) <= _CASE_CHARACTERS else f"{text[:_CASE_CHARACTERS]} ..."
