"""Each object of another library resumes exactly, or relume says what its case names."""

import pytest

import zoo_cases
from relume_tools import rehearse


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=f"{topic}-{case.library}-{case.object}")
        for topic, case in zoo_cases.all_cases()
    ],
)
def test_an_object_resumes_exactly_or_relume_says_why(case):
    verdict = rehearse(case.make_state, case.step, steps=case.steps)
    if case.refused:
        assert verdict.outcome == "refused" and case.refused in verdict.summary, str(verdict)
    elif case.warned:
        assert verdict.outcome in ("exact", "inexact"), str(verdict)
        assert any(case.warned in warning for warning in verdict.warnings), str(verdict)
    else:
        assert verdict.ok and not verdict.warnings, str(verdict)


def test_the_manual_has_the_table_of_the_cases():
    remedy = "run `.venv/bin/python tests/support/zoo_cases.py`"
    assert zoo_cases.PAGE.read_text() == zoo_cases.page(), remedy
