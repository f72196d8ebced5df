"""The verdict and the reports, as a backend's author and their CI meet them."""

import json
from xml.etree import ElementTree

import pytest

import relume_conformance

MAIN = "import sys, relume_conformance; sys.exit(relume_conformance.main({}))"


def test_a_fault_is_reported_in_every_form_even_when_asserts_are_off(python_with, tmp_path):
    call = "['ListsTuples'], json='out/a.json', junit='a.xml', seed=7, examples=11"
    done = python_with(["ListsTuples"], "-O", "-c", MAIN.format(call))
    repeat = "relume conformance ListsTuples --seed 7 --examples 11"
    assert done.returncode == 1, done.stderr
    assert "ListsTuples does not conform: 33 passed, 4 undeclared, 1 failed" in done.stdout
    assert f"repeat: {repeat}" in done.stdout

    report = json.loads((tmp_path / "out/a.json").read_text())
    assert (report["conforms"], report["seed"], report["examples"]) == (False, 7, 11)
    assert {"python", "relume", "hypothesis", "broken-backends"} <= set(report["versions"])
    assert all(clause["examples"] for clause in report["clauses"] if clause["status"] == "pass")
    undeclared = [one["clause"] for one in report["clauses"] if one["status"] == "undeclared"]
    assert undeclared == ["1.4", "2.12", "2.31", "2.34"]
    [failed] = [clause for clause in report["clauses"] if clause["status"] == "fail"]
    assert (failed["clause"], failed["repeat"]) == ("2.2", repeat)
    assert "expected the type tuple, found list" in failed["problem"]
    assert "(" in failed["case"]

    [suite] = ElementTree.parse(tmp_path / "a.xml").getroot()
    assert (suite.get("tests"), suite.get("failures")) == ("38", "1")
    [case] = suite.findall("testcase[failure]")
    assert case.get("name") == "2.2 Structure"
    assert repeat in case.findtext("failure")


def test_one_line_gives_pytest_an_item_for_each_clause(python_with, tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import relume_conformance\n"
        "test_skips = relume_conformance.tests('Skips')\n"
        "test_absent = relume_conformance.tests('LacksItsFramework')\n"
    )
    chosen = "absent or 2.3] or 2.5"
    done = python_with(["Skips", "LacksItsFramework"], "-m", "pytest", "-q", "-k", chosen)
    assert "2 failed, 1 passed, 36 deselected" in done.stdout
    assert "FAILED test_mine.py::test_skips[format-Skips-2.3]" in done.stdout
    assert "install relume-nothing[all]" in done.stdout


@pytest.mark.parametrize(
    ("name", "status", "says"),
    [
        ("LacksItsFramework", 2, "needs no_such_framework; install relume-nothing[all]"),
        ("CannotBeIsolated", 2, "need a private network, and none can be had"),
        ("HasNoRoles", 1, "offers no Framework, Format or Group"),
    ],
)
def test_what_cannot_be_tested_cannot_pass(python_with, monkeypatch, name, status, says):
    monkeypatch.setenv("THREAD_AFTER_FORK", "1")
    done = python_with([name], "-c", MAIN.format([name]))
    assert done.returncode == status
    assert says in done.stdout + done.stderr


def test_the_suite_says_what_to_install_without_hypothesis(python_with):
    hidden = "import sys; sys.modules['hypothesis'] = None; "
    done = python_with([], "-c", hidden + MAIN.format(["pickle"]))
    assert done.returncode == 2
    assert "install relume[conformance]" in done.stderr


@pytest.mark.parametrize(
    ("names", "options", "says"),
    [
        ([], {}, "name at least one backend"),
        (["pickle", "pikle"], {}, "no backend is named 'pikle'; choose from"),
        (["pickle"], {"examples": 9}, "ask for 10 or more"),
        (["pickle"], {"examples": 0}, "ask for 10 or more"),
        (["pickle"], {"junit": "."}, "Is a directory"),
    ],
)
def test_a_run_that_cannot_start_leaves_no_verdict(names, options, says, tmp_path, capsys):
    (stale := tmp_path / "report.json").write_text('{"conforms": true}')
    assert relume_conformance.main(names, json=stale, **options) == 2
    output = capsys.readouterr()
    assert says in output.err
    assert not output.out
    assert "true" not in stale.read_text()
