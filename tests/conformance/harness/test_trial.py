"""What a trial reports follows from its seed, and not from the speed of the machine."""

import faulthandler
import json
from itertools import count
from types import SimpleNamespace

import pytest
from hypothesis import strategies as st

from relume_conformance._harness import shrinking
from relume_conformance._harness.compare import require
from relume_conformance._harness.errors import Failure
from relume_conformance._harness.subject import Subject
from relume_conformance._harness.trial import Trial

LISTS = st.lists(st.integers(0, 1000), min_size=5)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a check that fails, where each case seems to take so long. Give all that it tried."""
    # A trial's watchdog would end this process five minutes later.
    monkeypatch.setattr(faulthandler, "dump_traceback_later", lambda *_, **__: None)

    def run(seconds_per_case, cases=LISTS, **options):
        def check(numbers):
            tried.append(numbers)
            require(sum(numbers) < 1500, "too much")

        clock = count(0, seconds_per_case)
        monkeypatch.setattr(shrinking, "time", SimpleNamespace(monotonic=lambda: next(clock)))
        trial, tried = Trial(Subject("b", "format", "f"), 0, 20, tmp_path), []
        with pytest.raises(Failure):
            trial.for_all(cases, check, **options)
        return tried, trial.finding

    return run


def failing(tried):
    return [numbers for numbers in tried if sum(numbers) >= 1500]


def test_a_slow_machine_tries_and_reports_the_same_cases(run):
    tried, finding = run(seconds_per_case=0)
    assert finding.problem == "too much"
    assert sum(json.loads(finding.case)) == 1500
    assert len(tried) > 40
    assert run(seconds_per_case=0.25) == (tried, finding)


def test_shrinking_ends_after_its_count_on_the_shortest_failure(run):
    tried, finding = run(seconds_per_case=0, shrinks=12)
    assert len(tried) == tried.index(failing(tried)[0]) + 1 + 12
    assert finding.problem == "too much"
    assert finding.case in map(str, failing(tried))
    assert len(finding.case) == min(len(str(numbers)) for numbers in failing(tried))


def test_the_report_says_when_the_clock_stopped_the_shrinking(run):
    tried, finding = run(seconds_per_case=100)
    assert len(failing(tried)) <= 2
    assert finding.problem.startswith("too much\nshrinking was stopped after 120 s")


def test_a_fixed_case_is_shrunk_too(run):
    harmless = st.lists(st.integers(0, 9), max_size=5)
    _, finding = run(seconds_per_case=0, cases=harmless, always=[[1, 900, 2, 3, 800, 4]])
    assert finding == ("too much", "[900, 800]")
